"""Jobs that measure scaling, here on simulated nodes or unchanged on a cluster. See docs/clusters.md."""
