"""The only importer of onnx and onnxruntime: graph surgery, providers and sessions."""

import os

# onnxruntime reports home unless this is set before it is first imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
