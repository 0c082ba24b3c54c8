"""The compiled core: schedulers, KV memory, replicas and the fleet. Arrays in and out, no I/O."""
