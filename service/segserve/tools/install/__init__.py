"""Writing model folders, for `segserve add` and `segserve export`."""
