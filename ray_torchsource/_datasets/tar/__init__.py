"""`TarDataset`: tar shards in WebDataset's layout, read by index.

`listing` finds the shards, and `reading` reads their bytes. `members` knows the tar format, and `layout`
groups members into samples. `scanning` finds all samples of a shard, `index` is the file that holds their
offsets, and `cache` builds each such file once. `catalog` numbers the samples of all shards, and `fetching`
reads the chosen ones.
"""
