"""All use of rasterio, which is the geo extra. Others import these modules only when they need them."""
