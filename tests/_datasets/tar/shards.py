"""Writing shards, and reading them with webdataset."""

import io
import tarfile


def packed(files, format=tarfile.PAX_FORMAT):
    """A tar file of (name, bytes) pairs. A `TarInfo` in a name's place is stored as it is."""
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w", format=format) as archive:
        for name, data in files:
            info = name if isinstance(name, tarfile.TarInfo) else tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return content.getvalue()


def numbered(numbers, padding=0):
    """A shard with a sample for each number: `cls` is the number, and `bin` has `padding` bytes."""
    files = []
    for number in numbers:
        files.append((f"{number:03d}.bin", bytes([number % 256]) * padding))
        files.append((f"{number:03d}.cls", str(number).encode()))
    return packed(files)


def write_numbered(folder, shards=3, each=10):
    folder.mkdir(exist_ok=True)
    for shard in range(shards):
        (folder / f"{shard:02d}.tar").write_bytes(numbered(range(shard * each, (shard + 1) * each)))
    return folder


def number_of(sample):
    return int(sample["cls"])


def every(dataset):
    return dataset.__getitems__(range(len(dataset)))


def by_webdataset(*paths):
    """What webdataset reads, with our `key` in the place of its own fields."""
    import webdataset

    samples = []
    for path in paths:
        with path.open("rb") as file:
            files = webdataset.tariterators.tar_file_expander([{"url": path.name, "stream": file}])
            for sample in webdataset.tariterators.group_by_keys(files):
                key = f"{sample.pop('__url__')}/{sample.pop('__key__').removeprefix('./')}"
                samples.append({"key": key, **sample})
    return samples
