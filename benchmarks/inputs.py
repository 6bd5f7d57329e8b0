"""The files that whole jobs read: more names for photos, texts, and spoken clips."""

import ast
import io
import json
import shutil
import subprocess
import sysconfig
from pathlib import Path

import numpy as np

RATE = 16_000


def linked(photos: Path, count: int) -> Path:
    """A folder of `count` names for these photos."""
    files, folder = sorted(photos.glob("*/*")), photos.with_name(f"photos-{count}")
    for number in range(count):
        (path := folder / str(number % 10) / f"{number}.jpg").parent.mkdir(parents=True, exist_ok=True)
        path.hardlink_to(files[number % len(files)])
    return folder


def write_texts(path: Path, count: int) -> Path:
    trees = (ast.parse(file.read_bytes()) for file in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    nodes = (
        node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.ClassDef)
    )
    texts = [" ".join(text.split()) for node in nodes if (text := ast.get_docstring(node))]
    path.write_text(json.dumps(np.random.default_rng(0).permutation(texts)[:count].tolist()))
    return path


def docstrings(scratch: Path) -> list[str]:
    return json.loads(write_texts(scratch / "texts.json", 10_000).read_text())


def write_clips(folder: Path, texts: list[str], count: int, *, most_words: int = 64) -> Path:
    """Ten words take about four seconds."""
    import soundfile
    import soxr

    if shutil.which("espeak-ng") is None:
        raise SystemExit("This suite needs the program espeak-ng, which speaks its clips.")
    folder.mkdir()
    words = (word for text in texts for word in text.split() if word.rstrip(".,").isalpha())
    for number, length in enumerate(np.random.default_rng(0).integers(4, most_words + 1, count)):
        sentence = " ".join(next(words) for _ in range(length))
        command = ["espeak-ng", "-v", "en-us", "-s", "150", "--stdout"]
        spoken = subprocess.run(command, input=sentence.encode(), capture_output=True, check=True)
        sound, rate = soundfile.read(io.BytesIO(spoken.stdout))
        soundfile.write(folder / f"{number}.flac", 0.9 * soxr.resample(sound, rate, RATE)[: 30 * RATE], RATE)
    return folder
