"""Tables of measured kernel times, fitted into per-GPU profiles."""
