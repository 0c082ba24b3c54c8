"""The keys of a plan, as `--json` prints it and as it is saved. Reading one needs no simulator."""
