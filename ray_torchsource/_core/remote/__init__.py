"""Stores that are reached over a network. `storage.py` is the way in.

`handler.py` makes any of them an Arrow file system that survives a fork and an outage. It talks through a
`Client`, of which each process has its own. `clients.py` has those, and `s3.py` the one for S3.
"""
