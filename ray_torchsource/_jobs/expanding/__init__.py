"""Jobs with `expand`, in which one sample gives any number of *chunks*, and each chunk a row.

    in a worker         `expander.py`   fills segments with chunks, whichever samples they are of
    with the model                      a segment of chunks is scored like any other
    in the job's        `gathering.py`  puts the rows back in order, and waits for each sample's last
    process             `pieces.py`     holds the rows that wait: a few in memory, and the others on disk
                        `staging.py`    writes whole samples as one part

A segment's `Expansion` says which samples its chunks are of. So the workers' segments may arrive in any
order, and no stage holds more than a few. A sample's rows are never in two parts, and a part appears whole,
so they are all there or none.
"""
