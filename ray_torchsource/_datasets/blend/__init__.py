"""Blending datasets by weight, in an order that is computed from the position."""
