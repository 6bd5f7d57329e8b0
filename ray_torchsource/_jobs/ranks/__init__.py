"""`engine="ranks"`: processes that a launcher has started share one job, and talk only through its folder.

    dealing.py       The samples are divided among the ranks. That is a *deal*.
    joining.py       The first rank stores its deal, and the others follow it.
    running.py       Each rank runs the local engine on its *share*, and leaves a *report* on its rows.
    completing.py    The rank that finds every report, and no other rank alive, keeps those rows, drops the
                     rest, and writes `_SUCCESS`.

A launch with another id or number of ranks makes a deal of its own, of what is left by then.
`_store/shares.py` has the files, and `_store/shared_folder.py` what a rank may do to the folder.
"""
