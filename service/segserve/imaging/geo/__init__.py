"""Rasters. The modules that use rasterio, which is the geo extra, are imported only when needed."""
