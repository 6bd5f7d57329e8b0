"""The local engine: `DataLoader` workers fetch, and this process scores and writes."""
