"""The compiled serving engine: arrays in, arrays out, no I/O."""
