"""A job's folder: Parquet parts under one schema, their keys and stamps, a record, and a lock."""
