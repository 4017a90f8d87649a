"""A data set as it was downloaded: which mask belongs to which image, and what its values mean."""
