"""The jobs' results side by side."""

from typing import Any

from release_tests.steps import FAULTS

Result = dict[str, Any]

# For six nodes. The others' speed-up is bounded by this machine's cores, so it has no target here.
TARGETS = {"waiting": 5.7, "prediction": 5.5, "scoring": 5.7, "ranks": 5.7, "feeding": 5.5}
MOST_PAUSE_SECONDS = 120
_READS = ("waiting", "tensors", "images")


def summarise(results: list[Result]) -> Result:
    """Each job's speed-up from its fewest nodes to its most, and the CPUs at which a ceiling ends it."""
    ceilings = next((result for result in results if result["job"] == "ceilings"), None)
    scaling = {}
    faults = {result["job"]: result for result in results if result["job"] in FAULTS}
    for name in dict.fromkeys(result["job"] for result in results):
        if name == "ceilings" or name in faults:
            continue
        runs = [result for result in results if result["job"] == name]
        few, many = runs[0], runs[-1]
        # Remote workers are set against one local worker.
        base = many.get("local_rows_per_second", few["rows_per_second"])
        scaling[name] = {
            "nodes": [few["nodes"], many["nodes"]],
            "rows_per_second": [base, many["rows_per_second"]],
            "speed_up": many["rows_per_second"] / base,
            "target": TARGETS.get(name) if (few["nodes"], many["nodes"]) == (1, 6) else None,
            "ends_at_cpus": last_useful_cpu(few, ceilings) if ceilings and name in _READS else None,
            "simulated": many["simulated"],
        }
    return {"version": 1, "scaling": scaling, "faults": faults, "ceilings": ceilings}


def last_useful_cpu(read: Result, ceilings: Result) -> int:
    """How many CPUs, each as fast as in `read`, make all that the driver and one consumer can take."""
    limits = [
        ceilings[rows][part][rate] / (read[rate] / read["cpus"])
        for rows, rate in [("small", "rows_per_second"), ("image", "bytes_per_second")]
        for part in ("driver", "consumer")
    ]
    return round(min(ceilings["driver"]["cpus"], *limits))


def missed(row: Result) -> bool:
    return row["target"] is not None and row["speed_up"] < row["target"]


def paused_too_long(fault: Result) -> bool:
    return fault["longest_pause_seconds"] > MOST_PAUSE_SECONDS


def has_missed(summary: Result) -> bool:
    scaling = summary["scaling"].values()
    return any(map(missed, scaling)) or any(map(paused_too_long, summary["faults"].values()))


def table(summary: Result) -> str:
    """The figures in Markdown: a table for each kind that the summary has."""
    kinds = {"scaling": _scaling_lines, "faults": _fault_lines, "ceilings": _ceiling_lines}
    return "\n\n".join(
        "\n".join(lines_of(summary[kind])) for kind, lines_of in kinds.items() if summary[kind]
    )


def _scaling_lines(scaling: Result) -> list[str]:
    lines = ["| job | nodes | rows/s | speed-up | target | scaling ends near | simulated |", "|---" * 7 + "|"]
    for name, row in scaling.items():
        cells = [
            name,
            "{} to {}".format(*row["nodes"]),
            "{:,.0f} to {:,.0f}".format(*row["rows_per_second"]),
            f"{row['speed_up']:.2f}x",
            f"{row['target']}x{', **missed**' * missed(row)}" if row["target"] else "",
            f"{row['ends_at_cpus']:,} CPUs" if row["ends_at_cpus"] else "",
            "; ".join(row["simulated"]),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return lines


def _fault_lines(faults: Result) -> list[str]:
    lines = ["| fault | hosts | rows, all right | longest pause | target | whole job |", "|---" * 6 + "|"]
    for name, fault in faults.items():
        cells = [
            name,
            str(fault["nodes"]),
            f"{fault['rows']:,}",
            f"{fault['longest_pause_seconds']:.0f} s",
            f"{MOST_PAUSE_SECONDS} s{', **missed**' * paused_too_long(fault)}",
            f"{fault['seconds']:.0f} s",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return lines


def _ceiling_lines(ceilings: Result) -> list[str]:
    lines = ["| ceiling | bytes in a row | rows/s | MB/s |", "|---" * 4 + "|"]
    for part in ("driver", "consumer"):
        for rows in (ceilings["small"], ceilings["image"]):
            rates = f"{rows[part]['rows_per_second']:,.0f} | {rows[part]['bytes_per_second'] / 1e6:,.0f}"
            lines.append(f"| {part} | {rows['row_bytes']:,.0f} | {rates} |")
    driver = "The driver handles {tasks_per_second:,.0f} tasks or {blocks_per_second:,.0f} blocks a second."
    return [*lines, "", driver.format(**ceilings["driver"])]
