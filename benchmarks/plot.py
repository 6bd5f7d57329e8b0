"""`python -m benchmarks.plot` draws the speed ratios of docs/performance.md into docs/speed.svg."""

import re
from collections.abc import Iterator

from matplotlib import pyplot, ticker

from devtools.loopback import ROOT

_RATIO = re.compile(r"^\| ([^|]+) \| ([\d.]+)x \|", re.MULTILINE)
_LOWER_IS_BETTER = re.compile("memory|over starting")


def ratios(page: str) -> Iterator[tuple[str, float]]:
    for section in page.split("\n## ")[1:]:
        title = section.partition("\n")[0]
        for workload, ratio in _RATIO.findall(section):
            if not _LOWER_IS_BETTER.search(workload):
                yield f"{title}: {workload.replace('`', '')}", float(ratio)


def main() -> None:
    names, rows = zip(*ratios((ROOT / "docs" / "performance.md").read_text()), strict=True)
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "speed", "font.size": 9})
    figure, axes = pyplot.subplots(figsize=(10, 1 + 0.22 * len(rows)), layout="constrained")
    axes.scatter(rows, range(len(rows)), color="#2a6fb0", zorder=3)
    axes.axvline(1, color="k", linewidth=0.8)
    axes.set_yticks(range(len(rows)), names)
    axes.set(xscale="log", xlabel="Speed as a ratio to the peer", ylim=(len(rows) - 0.5, -0.5))
    axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.xaxis.set_minor_locator(ticker.NullLocator())
    axes.grid(color="#e4e4e4")
    figure.savefig(ROOT / "docs" / "speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
