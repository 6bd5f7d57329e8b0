"""`python -m devtools.gpu` checks this package on a machine with a GPU, in under 8 minutes.

It runs the tests marked `gpu`, and then the benchmark suite `gpu`, which compares whole `predict` jobs with
the plain loop's outputs and times them. It needs no Ray, no download and no installation of this package.
Without a GPU, those tests are only collected, and the jobs run on the CPU at a tiny size.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from importlib.util import find_spec

from devtools.loopback import ROOT

# By the name that is imported, the name that pip knows.
REQUIRED = {
    **{name: name for name in ("cloudpickle", "numpy", "pandas", "pyarrow", "pytest", "safetensors")},
    **{name: name for name in ("torch", "torchvision", "tqdm", "urllib3", "xxhash")},
    "PIL": "pillow",
}
OPTIONAL = {
    "simplejpeg": "predict reads the JPEGs through torchvision's dataset",
    "transformers": "the job on texts is left out",
}
TEST_SECONDS = 120
ALL_SECONDS = 450


def gpu_test_files() -> list[str]:
    """Those that are not about Ray. Only they are collected, since others import what may be missing."""
    names = [path.relative_to(ROOT).as_posix() for path in sorted(ROOT.glob("tests/**/test_*.py"))]
    return [name for name in names if "_ray" not in name and "mark.gpu" in (ROOT / name).read_text()]


def run_step(name: str, arguments: list[str], seconds: float | None) -> bool:
    """Runs Python with these arguments, and says whether it succeeded in time."""
    print(f"\n## {name}", flush=True)
    began = time.monotonic()
    # In a session of its own, so that its workers can be ended with it.
    process = subprocess.Popen([sys.executable, "-u", *arguments], cwd=ROOT, start_new_session=True)
    try:
        outcome = "failed" if process.wait(seconds) else "passed"
    except subprocess.TimeoutExpired:
        outcome = "ran out of time"
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    print(f"\n{name}: {outcome} after {time.monotonic() - began:.0f} s", flush=True)
    return outcome == "passed"


def describe_the_gpu() -> str | None:
    import torch

    from ray_torchsource._core.device import gpu_type

    kind = gpu_type()
    if kind is None:
        return None
    return f"{torch.accelerator.device_count()} {kind} device(s), with torch {torch.__version__}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile", action="store_true", help="also time torch.compile, with no time limit")
    options = parser.parse_args()
    deadline = time.monotonic() + ALL_SECONDS

    if missing := [package for module, package in REQUIRED.items() if find_spec(module) is None]:
        sys.exit(f"This needs {', '.join(missing)}. Run: pip install {' '.join(missing)}")
    for module, effect in OPTIONAL.items():
        if find_spec(module) is None:
            print(f"{module} is missing, so {effect}.")
    gpu = describe_the_gpu()
    print(
        f"Found {gpu}." if gpu else "Found no GPU, so the jobs run on the CPU, and their speed means nothing."
    )

    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    quiet = ["-q", "-p", "no:cacheprovider", "-W", "ignore::pytest.PytestConfigWarning"]
    tests = ["-m", "pytest", *quiet, "-m", "gpu and not cluster", *gpu_test_files()]
    have_tests_passed = run_step("The GPU tests", tests, TEST_SECONDS)

    jobs = ["-m", "benchmarks", "gpu"] if gpu else ["-m", "benchmarks", "gpu", "--quick"]
    seconds = deadline - time.monotonic()
    if options.compile:
        os.environ["COMPILE"] = "1"
        seconds = None
    have_jobs_passed = run_step("Whole jobs against the loops", jobs, seconds)
    sys.exit(0 if have_tests_passed and have_jobs_passed else 1)


if __name__ == "__main__":
    main()
