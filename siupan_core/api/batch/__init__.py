"""Fuse many pairs, locally or on a Dask cluster."""
