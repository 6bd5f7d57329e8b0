"""Lets a process that drives Ray fork DataLoader workers."""

import gc
import os


def protect_ray_from_forks() -> None:
    """A forked child that collects its parent's garbage frees Ray objects through the parent's socket,
    after which the parent can hang. So no child looks at what it inherited.
    """
    os.register_at_fork(after_in_child=gc.freeze)
