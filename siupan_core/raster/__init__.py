"""Raster and vector I/O. This is the only package that imports rasterio."""
