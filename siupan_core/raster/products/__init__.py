"""Vendor products: locating their PAN and MS files and reading their metadata."""
