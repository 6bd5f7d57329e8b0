"""Parquet files and Petastorm stores, as a torch dataset."""

from ray_torchsource.parquet._dataset import ParquetDataset

__all__ = ["ParquetDataset"]
