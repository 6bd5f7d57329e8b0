"""`AudioFolder` and `VideoFolder`. Their decoders are extras, and are imported only when they are needed."""
