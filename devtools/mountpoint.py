"""A FUSE file system under the rules of Mountpoint for Amazon S3.

`python mountpoint.py FOLDER` acts as `mount-s3 --allow-delete --allow-overwrite` does on a general bucket:

- Nothing can be renamed, linked or given another time or mode.
- A file is written from its start to its end, by one writer. An old one must be truncated as it is opened.
- It cannot be read or deleted while it is written, nor be overwritten while it is read.
- Closing or syncing a file ends its writing.
"""

import errno
import itertools
import os
import stat
import sys
import time

import mfusepy as fuse


class Bucket(fuse.Operations):
    use_ns = True

    def __init__(self) -> None:
        self._files: dict[str, bytearray] = {}
        self._times: dict[str, int] = {}
        self._folders = {"/"}
        self._writers: dict[str, int] = {}
        self._readers: dict[int, str] = {}
        self._handles = itertools.count(1)

    def getattr(self, path, fh=None):
        if path in self._folders:
            return {"st_mode": stat.S_IFDIR | 0o755, "st_nlink": 2}
        if path not in self._files:
            raise fuse.FuseOSError(errno.ENOENT)
        status = {"st_mode": stat.S_IFREG | 0o644, "st_nlink": 1}
        return status | {"st_size": len(self._files[path]), "st_mtime": self._times[path]}

    def readdir(self, path, fh):
        inside = [name for name in {*self._files, *self._folders} - {"/"} if os.path.dirname(name) == path]
        return [".", "..", *map(os.path.basename, inside)]

    def mkdir(self, path, mode):
        self._folders.add(path)

    def rmdir(self, path):
        if len(self.readdir(path, None)) > 2:
            raise fuse.FuseOSError(errno.ENOTEMPTY)
        self._folders.remove(path)

    def create(self, path, mode, flags=None):
        self._files[path] = bytearray()
        self._times[path] = int(time.time()) * 10**9
        self._writers[path] = next(self._handles)
        return self._writers[path]

    def open(self, path, flags):
        if path in self._writers:
            raise fuse.FuseOSError(errno.EPERM)
        if flags & os.O_TRUNC and path not in self._readers.values():
            return self.create(path, 0)
        if flags & (os.O_WRONLY | os.O_TRUNC):
            raise fuse.FuseOSError(errno.EPERM)
        handle = next(self._handles)
        self._readers[handle] = path
        return handle

    def read(self, path, size, offset, fh):
        if fh not in self._readers:
            raise fuse.FuseOSError(errno.EBADF)
        return bytes(self._files[path][offset : offset + size])

    def write(self, path, data, offset, fh):
        if self._writers.get(path) != fh or offset != len(self._files[path]):
            raise fuse.FuseOSError(errno.EINVAL)
        self._files[path] += data
        return len(data)

    def fsync(self, path, datasync, fh):
        self.flush(path, fh)

    def flush(self, path, fh):
        if self._writers.get(path) == fh:
            del self._writers[path]

    def release(self, path, fh):
        self.flush(path, fh)
        self._readers.pop(fh, None)

    def unlink(self, path):
        if path in self._writers:
            raise fuse.FuseOSError(errno.EPERM)
        del self._files[path]

    def rename(self, old, new):
        raise fuse.FuseOSError(errno.ENOSYS)

    def _refuse(self, *arguments):
        raise fuse.FuseOSError(errno.EPERM)

    chmod = chown = link = symlink = truncate = utimens = _refuse


if __name__ == "__main__":
    fuse.FUSE(Bucket(), sys.argv[1], foreground=True, nothreads=True)
