"""A prediction's server."""

from ray_torchsource.monitor.server import JobServer
from ray_torchsource.monitor.totals import Add, GetTotals, Tally


class PredictServer(JobServer):
    """The totals of the preprocessing and scoring workers."""

    def __init__(self) -> None:
        tally = Tally()
        self.register(Add, tally.add)
        self.register(GetTotals, tally.get)
