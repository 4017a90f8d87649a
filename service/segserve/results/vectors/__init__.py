"""Connected regions of a mask, as polygons."""
