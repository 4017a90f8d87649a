"""Serve an exported segmentation model, and get its own framework's mask.

The examples use the built-in model, and a portrait of 512 x 512 pixels in photo.jpg.

>>> import segserve
>>> result = segserve.load("portrait").segment("photo.jpg")
>>> result.mask.shape
(512, 512)
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from segserve.errors import SegserveError
    from segserve.library import Result, Segmenter, load

# onnxruntime reports home unless this is set before it is first imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

__all__ = ["Result", "Segmenter", "SegserveError", "load"]
_HOMES = {"Result": "library", "Segmenter": "library", "SegserveError": "errors", "load": "library"}


def __getattr__(name: str) -> object:
    """Import a name at its first use, so that a command imports only what it needs."""
    if name not in _HOMES:
        raise AttributeError(f"module 'segserve' has no attribute {name!r}")
    return getattr(import_module(f"segserve.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
