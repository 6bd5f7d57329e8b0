"""Servers that a job's workers talk to, and the report on where its time went.

Nothing here imports torch or `ray.data`, so that the actor starts fast.
"""
