"""Request logs: reading, shaping and generating them."""
