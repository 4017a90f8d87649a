"""Other servers' protocols, over the same pipeline."""
