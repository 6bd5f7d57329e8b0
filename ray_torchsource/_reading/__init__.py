"""Reading one shard of any kind of dataset, for the datasource and the loader alike."""
