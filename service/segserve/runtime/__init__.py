"""Edits graphs and runs them on a provider. No other package imports onnxruntime."""
