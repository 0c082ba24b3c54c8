"""The search for the smallest fleet that meets an SLO."""
