"""The database of measurements, profiles and plans."""
