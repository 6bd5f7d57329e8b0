"""`python -m benchmarks.plot` draws the latest results' speed ratios into docs/speed.svg."""

import json

from matplotlib import pyplot, ticker

from benchmarks.__main__ import RESULTS, SUITES
from benchmarks.harness import Row
from devtools.loopback import ROOT


def main() -> None:
    named = [
        (f"{suite}: {row.workload.replace('`', '')}", row)
        for suite in SUITES
        if (path := RESULTS / f"{suite}.json").exists()
        for row in (Row(**fields) for fields in json.loads(path.read_text()))
        if row.unit == "x" and row.target is not None and not row.at_most
    ]
    names, rows = zip(*named, strict=True)
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "speed", "font.size": 9})
    figure, axes = pyplot.subplots(figsize=(10, 1 + 0.27 * len(rows)), layout="constrained")
    axes.scatter([row.value for row in rows], range(len(rows)), color="#2a6fb0", zorder=3)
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
