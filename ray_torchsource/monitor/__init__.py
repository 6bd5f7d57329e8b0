"""Servers that a job's workers talk to, and the report on where its time went.

Nothing here imports torch or `ray.data`, so that the actor starts fast.
"""

from ray_torchsource.monitor.monitor import Monitor
from ray_torchsource.monitor.server import JobServer

__all__ = ["JobServer", "Monitor"]
