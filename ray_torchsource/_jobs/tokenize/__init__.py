"""Text to token files, behind `ray-torchsource tokenize`.

Ray workers import `encoder`, so it imports no torch, transformers or datasets.
"""
