"""What all datasets of files share: one listing, one set of keys and stamps, and one way of fetching.

`listing.list_files` turns a user's source into a `FileList`, whose items are `File`s that can be read.
"""
