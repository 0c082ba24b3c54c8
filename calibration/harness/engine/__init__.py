"""Timing the steps of vLLM itself, which lives in an environment of its own."""
