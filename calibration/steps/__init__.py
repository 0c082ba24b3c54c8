"""Whole steps: importing them, and fitting a profile to them."""
