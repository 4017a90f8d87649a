"""Other servers' protocols, a thin file each, over the same pipeline."""
