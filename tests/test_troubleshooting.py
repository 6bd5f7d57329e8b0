"""Each heading of the troubleshooting page quotes a message, with `…` for the parts that vary."""

import ast
import re
from functools import cache

from devtools.loopback import ROOT

HEADINGS = re.findall(r"(?m)^## (.*)", (ROOT / "docs" / "troubleshooting.md").read_text())


@cache
def texts_in(source):
    """A module's strings, with those that are written over several lines joined."""
    constants = [node.value for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant)]
    return "\n".join(value for value in constants if isinstance(value, str))


def test_each_headings_words_are_in_one_module_of_the_source():
    sources = [path.read_text() for path in (ROOT / "ray_torchsource").rglob("*.py")]

    def is_found(heading):
        words = re.findall(r"\w+", heading)
        likely = [source for source in sources if all(word in source for word in words)]  # Parsing is slow.
        pieces = [piece.strip() for piece in heading.split("…")]
        return any(all(piece in texts_in(source) for piece in pieces) for source in likely)

    assert HEADINGS
    assert [heading for heading in HEADINGS if not is_found(heading)] == []


def test_the_headings_are_in_alphabetical_order():
    def place(heading):
        return heading.startswith("…"), heading.replace("…", "").lower().split()

    assert sorted(HEADINGS, key=place) == HEADINGS
