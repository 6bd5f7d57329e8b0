"""Samples that are ranges of files in a store.

`folders` finds the files, `versions` holds each to one version, `ranges` fetches early on `threads`, and
`cache` keeps what was fetched.
"""
