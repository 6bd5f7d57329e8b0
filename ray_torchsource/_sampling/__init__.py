"""Order as arithmetic: permutations, shares, blends and random streams."""
