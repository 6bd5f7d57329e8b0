"""A Ray head with one process less. It is outside `compat`, whose import loads Ray Data."""

from collections.abc import Iterator
from contextlib import contextmanager

from ray._private.node import Node


@contextmanager
def without_usage_server() -> Iterator[None]:
    """With the dashboard off, Ray still waits a second for its server, which then only gathers usage
    statistics. `ray.init` does not send those.
    """
    rays = Node.start_api_server
    Node.start_api_server = lambda node, **options: setattr(node, "_webui_url", "")
    try:
        yield
    finally:
        Node.start_api_server = rays
