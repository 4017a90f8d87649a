"""Edits graphs and runs them on a provider. No other package imports onnxruntime."""

import os

# onnxruntime reports home unless this is set before it is first imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
