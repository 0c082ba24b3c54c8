"""The search for the smallest fleet that meets an SLO."""

FORMAT = 1  # of a plan as JSON. Keys may be added; any other change raises it.
