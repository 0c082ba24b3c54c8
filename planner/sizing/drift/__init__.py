"""Whether a saved plan still holds on newer traffic, and if not, what changed."""
