"""The job `scoring` with `engine="ranks"`: one rank on each host, and no Ray among them."""

import argparse
import sys
import time

from release_tests import job, scoring
from release_tests.cluster import Cluster

FLAGS = scoring.FLAGS
_RANK = """
import sys
import ray_torchsource as rts
from release_tests.workload import Numbers, WaitingModel
rts.predict(WaitingModel(float(sys.argv[1])), Numbers(int(sys.argv[2])), sys.argv[3], engine="ranks")
"""


def run(options: argparse.Namespace, cluster: Cluster) -> job.Result:
    count = len(cluster.hosts)
    rows = options.rows * count
    out = scoring.new_folder(options.uri, "ranks")
    command = [sys.executable, "-c", _RANK, str(options.model_milliseconds / 1000), str(rows), out]
    started = time.time()
    ranks = [
        host.start(command, {"RANK": str(rank), "LOCAL_RANK": "0", "WORLD_SIZE": str(count)})
        for rank, host in enumerate(cluster.hosts)
    ]
    codes = [rank.wait() for rank in ranks]
    ended = time.time()
    if any(codes):
        raise AssertionError(f"The ranks ended with the codes {codes}.")
    figures = scoring.figures(scoring.checked(out, rows), started, ended)
    return job.publish("ranks", figures, options.out, [scoring.WAITS])
