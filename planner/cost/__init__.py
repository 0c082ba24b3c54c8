"""What one engine step costs, and the profiles that say so."""
