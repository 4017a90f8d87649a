"""Scenes of the shapes that the instance fixtures were trained on, and the F1 of what is found there."""

import cv2
import numpy as np

NAMES = ("circle", "square", "triangle")
TINTS = np.array([[215, 60, 50], [60, 190, 70], [55, 85, 220]])


def scene(width, height, count, radii=(13, 26), seed=0):
    """The pixels, an image of the shapes' numbers, and their names. A third are put against another."""
    rng = np.random.default_rng(seed)
    ground = rng.uniform(110, 150, (height // 128 + 2, width // 128 + 2, 1)) + np.zeros(3)
    pixels = cv2.resize(ground.astype(np.uint8), (width, height))
    numbers = np.zeros((height, width), np.int32)
    placed, names = np.empty((0, 3)), []
    while len(names) < count:
        kind = rng.integers(3)
        radius = rng.uniform(*radii) * (1, 1.2, 1.35)[kind]
        inner = radius * (1, 0.75, 0.6)[kind]
        centre = rng.uniform(radius, (width - radius, height - radius))
        if len(names) % 3 == 2:
            *other, reach = placed[rng.integers(len(placed))]
            centre = other + 0.96 * (reach + inner) * _directions(rng.uniform(0, 7, 1))[0]
        gaps = np.hypot(*(placed[:, :2] - centre).T) / (placed[:, 2] + inner)
        if (gaps < 0.95).any() or (centre < 0).any() or (centre > (width, height)).any():
            continue
        corners = (48, 4, 3)[kind]
        angles = rng.uniform(0, 7) + np.arange(corners) * 2 * np.pi / corners
        outline = [np.rint(16 * (centre + radius * _directions(angles))).astype(np.int32)]
        color = (TINTS[kind] + rng.uniform(-35, 35, 3)).clip(0, 255)
        placed = np.vstack([placed, [*centre, inner]])
        names.append(NAMES[kind])
        cv2.fillPoly(pixels, outline, color.tolist(), cv2.LINE_AA, 4)
        cv2.polylines(pixels, outline, True, (0.35 * color).tolist(), 1, cv2.LINE_AA, 4)
        cv2.fillPoly(numbers, outline, len(names), cv2.LINE_8, 4)
    return pixels, numbers, names


def _directions(angles):
    return np.stack([np.cos(angles), np.sin(angles)], axis=1)


def tally(found, numbers, names):
    """The right, found and true counts. A right one has a true shape's name, and an IoU over 0.5.

    A found one's `mask` is any index into `numbers`.
    """
    areas = np.bincount(numbers.ravel(), minlength=len(names) + 1)
    matched = set()
    for item in found:
        shared = np.bincount(numbers[item["mask"]], minlength=len(areas))
        ious = shared / np.maximum(1, areas + shared.sum() - shared)
        best = ious[1:].argmax() + 1
        if ious[best] > 0.5 and names[best - 1] == item["name"]:
            matched.add(best)
    return np.array([len(matched), len(found), np.count_nonzero(areas[1:])])


def f1(counts):
    right, found, true = counts
    return 2 * right / (found + true)
