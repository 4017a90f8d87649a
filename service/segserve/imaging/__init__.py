"""Reading images, transforming them for a network, and resampling its scores."""
