"""Image sources and their nodata masks, tiling and display, independent of GDAL."""
