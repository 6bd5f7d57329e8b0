"""The loader inside accelerate, transformers' Trainer and Lightning, whose internals only this package uses.

`hooks` is all that the loader calls. No module here imports a framework before the user has.
"""
