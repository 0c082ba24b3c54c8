"""Measuring step times, and fitting profiles to them."""
