"""Whole jobs, as the commands run them. They import `_ray` only when they are asked to use it."""

# Here, so that the command can list them without importing torch. `ENGINES` in `calls.py` starts each.
ENGINE_NAMES = ("auto", "local", "ray", "ranks")
