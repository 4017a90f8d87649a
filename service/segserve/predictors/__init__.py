"""What a model means: how an image becomes its networks' inputs, and their outputs a prediction."""
