"""Model folders: reading, loading, watching and writing them."""
