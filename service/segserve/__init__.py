"""Serve a PaddleSeg export, and get PaddleSeg's own mask.

>>> result = segserve.load("model_store/portrait").segment("photo.jpg")
"""

from segserve.errors import SegserveError
from segserve.library import Result, Segmenter, load

__all__ = ["Result", "Segmenter", "SegserveError", "load"]
