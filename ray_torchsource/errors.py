"""The exceptions that users catch."""

__all__ = ["SampleError"]


class SampleError(RuntimeError):
    """A sample could not be read, or does not fit beside the others.

    `index` is its index in a map-style dataset, or its position in a stream's shard.
    """

    def __init__(self, message: str, index: int | None = None) -> None:
        super().__init__(message)
        self.index = index
