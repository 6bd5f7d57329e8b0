"""The training loader: one data set-up for every launcher, sharded and resumable."""
