"""The jobs' results side by side."""

from typing import Any

Result = dict[str, Any]

# For six nodes. The others' speed-up is bounded by this machine's cores, so it has no target here.
TARGETS = {"waiting": 5.7, "prediction": 5.5, "feeding": 5.5}


def summarise(results: list[Result]) -> Result:
    """Each job's speed-up from its fewest nodes to its most, and the CPUs at which a ceiling ends it."""
    ceilings = next((result for result in results if result["job"] == "ceilings"), None)
    scaling = {}
    for name in dict.fromkeys(result["job"] for result in results if result["job"] != "ceilings"):
        runs = [result for result in results if result["job"] == name]
        few, many = runs[0], runs[-1]
        # Remote workers are set against one local worker.
        base = many.get("local_rows_per_second", few["rows_per_second"])
        scaling[name] = {
            "nodes": [few["nodes"], many["nodes"]],
            "rows_per_second": [base, many["rows_per_second"]],
            "speed_up": many["rows_per_second"] / base,
            "target": TARGETS.get(name) if (few["nodes"], many["nodes"]) == (1, 6) else None,
            "ends_at_cpus": last_useful_cpu(few, ceilings)
            if ceilings and name not in ("prediction", "feeding")
            else None,
            "simulated": many["simulated"],
        }
    return {"version": 1, "scaling": scaling, "ceilings": ceilings}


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


def table(summary: Result) -> str:
    lines = ["| job | nodes | rows/s | speed-up | target | scaling ends near | simulated |", "|---" * 7 + "|"]
    for name, row in summary["scaling"].items():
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
    if ceilings := summary["ceilings"]:
        lines += ["", "| ceiling | bytes in a row | rows/s | MB/s |", "|---" * 4 + "|"]
        for part in ("driver", "consumer"):
            for rows in (ceilings["small"], ceilings["image"]):
                rates = f"{rows[part]['rows_per_second']:,.0f} | {rows[part]['bytes_per_second'] / 1e6:,.0f}"
                lines.append(f"| {part} | {rows['row_bytes']:,.0f} | {rates} |")
        driver = (
            "The driver handles {tasks_per_second:,.0f} tasks or {blocks_per_second:,.0f} blocks a second."
        )
        lines += ["", driver.format(**ceilings["driver"])]
    return "\n".join(lines)
