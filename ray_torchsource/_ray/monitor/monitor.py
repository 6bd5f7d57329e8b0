"""The object that users pass as `monitor=`."""

import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

import ray

from ray_torchsource._core.report import Report, make_report
from ray_torchsource._core.timing import Totals
from ray_torchsource._ray.monitor.host import Client, Host, JobServer, start_host
from ray_torchsource._ray.monitor.reads import GetSkipped, ReadServer
from ray_torchsource._ray.monitor.totals import GetTotals, Reporter, TotalsServer
from ray_torchsource._ray.session import ensure_ray


class Monitor:
    """Collects a job's rows, skipped samples and time. Pass it as `monitor=` to a read or a prediction.

    Its one actor starts when first needed, and all copies of a monitor share it.
    """

    def __init__(self) -> None:
        self._host: Host | None = None
        self._lock = threading.Lock()

    def __repr__(self) -> str:
        return f"Monitor({'not started' if self._host is None else 'started'})"

    def report(self) -> Report:
        """The totals of every pass so far. It may be called while the job runs."""
        if self._host is None:
            return make_report(Totals(), Totals(), [])
        read, predict = self._host.client("read"), self._host.client("predict")
        answers = [read.submit(GetTotals()), predict.submit(GetTotals()), read.submit(GetSkipped())]
        return make_report(*ray.get(answers))

    @property
    def skipped(self) -> list[int]:
        """The indices of the samples that `max_errors` let a read skip, sorted."""
        return [] if self._host is None else self._read_client().ask(GetSkipped())

    def host(self, server: JobServer) -> Client:
        """Runs a copy of `server` in this monitor's actor, and returns a client that workers can hold.

        Args:
            server: An instance of a `JobServer` subclass.
        """
        if not isinstance(server, JobServer):
            raise TypeError(f"server must be an instance of a JobServer subclass, but got {server!r}.")
        return self._started().add(uuid.uuid4().hex, server)

    def _read_client(self) -> Client:
        return self._started().client("read")

    def _reporter(self, job: Literal["read", "predict"]) -> Reporter:
        return Reporter(self._started().client(job))

    def _started(self) -> Host:
        with self._lock:
            if self._host is None:
                self._host = start_host(read=ReadServer(), predict=TotalsServer())
            return self._host

    def __getstate__(self) -> dict[str, Any]:
        # A copy that started an actor of its own would report to nobody. The start pickles too, and
        # on this thread that would reset Ray's list of the references in the object being pickled.
        if self._host is None:
            ensure_ray()
            with ThreadPoolExecutor(1) as thread:
                thread.submit(self._started).result()
        return {"_host": self._host}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._host = state["_host"]
        self._lock = threading.Lock()
