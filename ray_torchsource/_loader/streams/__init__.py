"""Streams: dividing one among its readers, which are the workers of all ranks, or the ranks themselves.

source      on each rank: starts the readers, compares what they report, and keeps the ranks in step
  workers   runs a reader in each DataLoader worker
    reader  seeds one share of the stream, cuts it into batches, and resumes it
      base  what a kind of stream says of that share: plain, pipes, hugging_face, web_dataset
"""
