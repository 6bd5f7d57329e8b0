"""Is this the same data? Every comparison of two builds, ranks, shards or runs is made from these parts.

| question | module |
|---|---|
| Do two processes hold the same map-style dataset? | `builds`, of `probes` and of its lists' `entries/` |
| Is it the dataset that a loader's state was saved with? | `contents` |
| Is one shard of a stream a copy of another? | `overlaps`, of what `beginnings` notes |
| Have two readers read the same samples? | `sample_digests`, which `_loader/agreement.py` exchanges |
| Is this the sample that a job's row was made from? | `column_digests` |

There are several ways to reduce a value to a number, since no one way serves all of these:

| way | sees | suits | is stored in |
|---|---|---|---|
| `_core/fingerprint.py` | each field, but for rounding | a few samples, from two machines | |
| `beginnings` | each field, without decoding it | samples on their way to the user | |
| `entries/` | lists, but for rounding and roots | a dataset, without fetching | run records |
| `sample_digests` | every bit | one sample at a time | loader states |
| `column_digests` | every bit, and the type | many samples at once | job folders |

What is stored never changes. The fingerprint lies in `_core/`, since our own datasets use its `checksum`.
"""
