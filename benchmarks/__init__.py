"""Speed and memory, as ratios to a well-configured peer in one run. See docs/performance.md."""
