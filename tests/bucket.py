"""A test's own folder on the S3 server, behind a proxy that counts the requests for it."""

from pathlib import Path

from devtools.s3 import S3
from ray_torchsource._core.storage import Store, locate


class Bucket:
    def __init__(self, s3, proxy, folder):
        self.proxy = proxy
        self._folder = folder
        filesystem, self._path = locate(s3.uri(folder))
        self._store = Store(filesystem)

    def uri(self, name=""):
        return S3(self.proxy.endpoint).uri(f"{self._folder}/{name}")

    def put(self, name, content):
        self._store.write(f"{self._path}/{name}", content)

    def get(self, name):
        return self._store.read(f"{self._path}/{name}")

    def upload(self, folder):
        for path in Path(folder).rglob("*"):
            if path.is_file():
                self.put(path.relative_to(folder), path.read_bytes())

    def ranges(self):
        """The file's name, the offset and the length of each ranged read since the counts were reset."""
        found = []
        for request in self.proxy.requests:
            if request.range:
                first, last = map(int, request.range.split("-"))
                found.append((request.target.rpartition("/")[2], first, last + 1 - first))
        return found
