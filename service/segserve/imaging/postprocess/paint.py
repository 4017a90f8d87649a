"""Masks drawn for people to look at."""

import cv2
import numpy as np

from segserve.imaging.arrays import Array
from segserve.imaging.postprocess.prediction import ResultSpec, union

_BAND = 1 << 18


def colored(ids: Array, spec: ResultSpec) -> Array:
    return np.array([c.color for c in spec.classes], np.uint8).take(ids, axis=0)


def overlay(photo: Array, mask: Array, spec: ResultSpec) -> Array:
    """0.6 photo + 0.4 colour. Classes that were not chosen leave the photo as it is."""
    result = np.empty_like(photo)
    step = max(1, _BAND // photo.shape[1])
    for top in range(0, len(photo), step):
        rows = slice(top, top + step)
        part = ids = mask[..., rows, :]
        if mask.ndim == 3:  # Where classes overlap, the last one shows.
            ids = np.array(spec.ids[::-1])[part[::-1].argmax(axis=0)]
        result[rows] = cv2.addWeighted(photo[rows], 0.6, colored(ids, spec), 0.4, 0)
        if spec.chosen or mask.ndim == 3:
            np.copyto(result[rows], photo[rows], where=union(part, spec)[..., None] == 0)
    return result


def cutout(photo: Array, alpha: Array, spec: ResultSpec) -> Array:
    result = cv2.cvtColor(photo, cv2.COLOR_RGB2RGBA)
    result[..., 3] = alpha
    return result
