"""Jobs that measure scaling, on hosts of this machine or on a cluster. See docs/release-tests.md."""
