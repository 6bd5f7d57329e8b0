"""Parquet files and Petastorm stores, as a torch dataset."""
