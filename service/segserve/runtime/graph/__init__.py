"""Reading, analysing and rewriting ONNX graphs."""
