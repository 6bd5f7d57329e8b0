"""The output folder: plain Parquet parts with one schema, a record, and a lock."""
