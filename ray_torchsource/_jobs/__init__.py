"""Whole jobs, as the commands run them. They import `_ray` only when they are asked to use it."""
