"""From an image's pixels to the network's input."""
