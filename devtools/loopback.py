"""Settings under which Ray, gloo, AWS clients and Hugging Face call nothing outside this machine."""

import atexit
import os
import shutil
import socket
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def confine() -> None:
    """Applies the settings to this process and its children. Call it before importing Ray.

    It does nothing where RAY_ADDRESS names a cluster, since that is no Ray of ours.
    """
    if os.environ.setdefault("RAY_ADDRESS", "local") != "local":
        return
    os.environ.setdefault("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
    # A head node that finds this file takes its cloud from it, and asks no metadata service.
    home = Path(tempfile.mkdtemp(prefix="rts-home-"))
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    os.environ.update(
        HOME=str(home),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # Despite its name, it puts a node on 127.0.0.1 on Linux too.
        AWS_EC2_METADATA_DISABLED="true",
        HF_HUB_OFFLINE="1",
        ORT_DISABLE_TELEMETRY="1",
        GLOO_SOCKET_IFNAME=min(name for _, name in socket.if_nameindex() if name.startswith("lo")),
        # Workers import datasets from the tests, the examples and the benchmarks.
        PYTHONPATH=os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
    )
