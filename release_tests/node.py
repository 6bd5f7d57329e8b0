"""Runs one Ray node until its host ends: `python -m release_tests.node ADDRESS`.

The head has no CPUs, and every other node has one CPU and one logical GPU. `ray start` would refuse
to join a cluster under the settings of `devtools/loopback.py`.
"""

import signal
import sys

from release_tests.namespaces import HEAD

PORT = 6379


def main(address: str) -> None:
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    is_head = address == HEAD
    if is_head:
        role = {"num_cpus": 0, "num_gpus": 0, "gcs_server_port": PORT, "include_dashboard": False}
        # By default a worker yields to every other program, and these hosts share their cores.
        role["_system_config"] = {"worker_niceness": 0}
    else:
        role = {"num_cpus": 1, "num_gpus": 1, "gcs_address": f"{HEAD}:{PORT}", "node_manager_port": 0}
    Node(RayParams(node_ip_address=address, object_store_memory=2**30, **role), head=is_head)
    print("ready", flush=True)
    signal.pause()


if __name__ == "__main__":
    main(sys.argv[1])
