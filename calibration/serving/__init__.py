"""Measured serving runs: replaying them, scoring predictions, and fitting to them."""
