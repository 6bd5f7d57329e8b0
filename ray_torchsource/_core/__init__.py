"""The mechanisms that every other layer shares, each in one module."""
