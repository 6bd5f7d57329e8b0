"""Dealing a range of positions to several readers."""


def contiguous_share(length: int, index: int, count: int) -> range:
    """Share `index` of `count` adjoining ranges that cover range(length) and differ by one at most."""
    return range(length * index // count, length * (index + 1) // count)
