"""Named configurations, replayed side by side."""
