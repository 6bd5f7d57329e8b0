"""Runs scenarios on each of two ranks, and writes down what they return.

    torchrun --nproc-per-node=2 -m tests.frameworks.two_ranks FOLDER first

The `first` launch ends by killing itself in the middle of a training, which the `second` resumes.
"""

import gc
import json
import sys
import traceback
from datetime import timedelta
from importlib import import_module
from pathlib import Path

import torch.distributed as dist

# Lightning's come before any Accelerator exists, since the loader would notice one.
LAUNCHES = {
    "first": ["accelerate_scenarios", "trainer_scenarios"],
    "second": ["lightning_scenarios"],
    "slow": ["slow_scenarios"],
}


def main(folder, launch):
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    scenarios = {}
    for module in LAUNCHES[launch]:
        scenarios |= import_module(f"tests.frameworks.{module}").SCENARIOS
    if launch == "second":
        scenarios |= import_module("tests.frameworks.trainer_scenarios").AFTER_THE_KILL
    gc.freeze()  # The frameworks collect often, and each pass would go through all their modules.
    results = {}
    for name, scenario in scenarios.items():
        try:
            results[name] = {"value": scenario(folder)}
        except Exception:
            results[name] = {"error": traceback.format_exc()}
        (folder / f"{launch}-{dist.get_rank()}.json").write_text(json.dumps(results))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
