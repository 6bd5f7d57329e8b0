"""The jobs and the faults, each with its flags for a full run and for a small one."""

from typing import NamedTuple

# Once Ray Data has run, it looks for new nodes only every 20 s.
NODE_DISCOVERY_SECONDS = 21


class Sizes(NamedTuple):
    full: str
    small: str


JOBS = {
    # Long enough that the fraction of a second which any pass costs is small on six hosts too.
    "waiting": Sizes("--rows 4800 --passes 3", "--rows 30 --passes 1"),
    "tensors": Sizes("--rows 1200 --passes 2", "--rows 50 --passes 1"),
    "images": Sizes("--rows 480 --objects 96 --passes 2", "--rows 20 --objects 8 --passes 1"),
    "prediction": Sizes(
        "--rows 3200 --passes 1 --milliseconds 0 --model-milliseconds 20", "--rows 150 --passes 1"
    ),
    "scoring": Sizes("--rows 8000", "--rows 1000"),
    "ranks": Sizes("--rows 8000", "--rows 1000"),
    "feeding": Sizes("--rows 400 --passes 3", "--rows 20 --passes 1"),
    "ceilings": Sizes(
        "--rows 2000000 --image-rows 2000 --blocks 1000 --passes 2",
        "--rows 1000 --image-rows 20 --blocks 20 --passes 1",
    ),
}
FAULTS = {
    "host_killed": Sizes("--rows 10000", "--rows 9000"),
    "link_down": Sizes("--rows 10000", "--rows 9000"),
    "late_host": Sizes("--rows 16000", "--rows 16000"),
    "store_throttles": Sizes("--rows 2000 --model-milliseconds 30", "--rows 1500 --model-milliseconds 30"),
}
NEED_HOSTS = {"ranks", *FAULTS}
NEED_A_STORE = {"images", "scoring", *NEED_HOSTS}
