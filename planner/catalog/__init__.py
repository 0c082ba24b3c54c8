"""Models, GPUs and memory. Standard library only at import."""
