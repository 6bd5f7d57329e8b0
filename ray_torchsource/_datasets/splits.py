"""Refusing a folder that holds training and held-out data, which a folder's reader would mix."""

import posixpath
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

_SPLITS = {
    **dict.fromkeys(("train", "training"), 0),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval"), 1),
    **dict.fromkeys(("test", "testing", "holdout", "heldout"), 2),
}
_WORD = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def check_one_split(paths: Sequence[str]) -> None:
    """A `key=value` folder is a column, and so no split. Nor is a word that every path has."""
    if len(paths) < 2:
        return
    folder = posixpath.commonpath(paths)
    names = {path: re.sub("[^/]*=[^/]*/", "", path[len(folder) + 1 :]) for path in paths}
    words = {path: [w for w in _WORD.findall(name) if w.lower() in _SPLITS] for path, name in names.items()}
    for word in list(words[paths[0]]):
        if all(word in found for found in words.values()):
            for found in words.values():
                found.remove(word)
    splits = {path: _SPLITS[found[-1].lower()] for path, found in words.items() if found}
    if len(set(splits.values())) < 2:
        return
    first, last = min(splits, key=splits.__getitem__), max(splits, key=splits.__getitem__)
    word, wanted = words[first][-1], {path for path in splits if splits[path] == splits[first]}

    def mistakes(pattern: str) -> int:
        return len(wanted ^ {p for p in paths if any(fnmatchcase(n, pattern) for n in names[p].split("/"))})

    pattern = min(f"{word}*", f"*{word}*", f"*_{word}*", f"*-{word}*", f"*{word}.*", key=mistakes)
    at_top = all(fnmatchcase(path[len(folder) + 1 :].split("/")[0], pattern) for path in wanted)
    raise ValueError(
        f"{folder} holds several splits, such as {names[first]} and {names[last]}. Name one with a pattern, "
        f"such as '{folder}/{'' if at_top else '**/'}{pattern}', or all of them with '{folder}/*'."
    )
