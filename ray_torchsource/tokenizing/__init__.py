"""Text to token files, behind `ray-torchsource tokenize`.

Ray workers import `workers` and `encoder`, so those two import no torch, transformers or datasets.
"""
