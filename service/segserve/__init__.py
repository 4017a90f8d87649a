"""Serve an exported segmentation model, and get its own framework's mask.

>>> result = segserve.load("model_store/portrait").segment("photo.jpg")
"""

from segserve.errors import SegserveError
from segserve.library import Result, Segmenter, load

__all__ = ["Result", "Segmenter", "SegserveError", "load"]
