"""Serve an exported segmentation model, and get its own framework's mask.

The examples use the built-in model, and a portrait of 512 x 512 pixels in photo.jpg.

>>> import segserve
>>> result = segserve.load("portrait").segment("photo.jpg")
>>> result.mask.shape
(512, 512)
"""

from segserve.errors import SegserveError
from segserve.library import Result, Segmenter, load

__all__ = ["Result", "Segmenter", "SegserveError", "load"]
