"""Timing real forward steps. Needs PyTorch and the standard library, and nothing else."""
