"""From the network's scores to masks and pictures."""
