"""Killing or pausing a forked job at one of its steps in the folder."""

import itertools
import os
import signal

from ray_torchsource._store.place import Place


def at_step(step, action):
    """In a fork: calls `action` at that one of the moments before and after each change to the folder."""
    steps = itertools.count()

    def take_step():
        if next(steps) == step:
            action()

    def stepping(function):
        def run(*given, **options):
            take_step()
            result = function(*given, **options)
            take_step()
            return result

        return run

    for name in "stage", "publish", "delete", "touch":
        setattr(Place, name, stepping(getattr(Place, name)))


def kill():
    os.kill(os.getpid(), signal.SIGKILL)
