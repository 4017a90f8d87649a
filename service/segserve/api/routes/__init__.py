"""segserve's own routes."""
