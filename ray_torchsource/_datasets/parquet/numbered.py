"""A `ParquetDataset` as a map-style dataset, for a job."""

from ray_torchsource._datasets.parquet.positions import Positions


class NumberedRows(Positions):
    """Index n is row n of the files, even if the dataset shuffles. Neighbouring indices are fast."""

    def _order_key(self, seed: int, epoch: int) -> None:
        return None
