"""What never runs in a request: writing model folders, and comparing ways to serve them."""
