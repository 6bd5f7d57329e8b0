"""Programs that show whole jobs. Run one with `python -m examples.NAME`."""
