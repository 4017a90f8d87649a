"""What a model predicts, and the arrays, regions and pictures that are made of it."""
