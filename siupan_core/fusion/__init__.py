"""Tiled fusion of a registered PAN/MS pair, and checks of the result."""
