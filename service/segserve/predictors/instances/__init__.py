"""Instance segmentation. Each family is one function from a graph's outputs to instances."""
