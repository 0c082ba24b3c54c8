"""The dashboard: it parses, calls what the command line calls, and displays."""
