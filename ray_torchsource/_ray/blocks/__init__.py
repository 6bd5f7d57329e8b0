"""Ray's blocks: to and from its column types, to and from batches, and re-batching."""
