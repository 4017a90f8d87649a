"""Cityscapes' file names, and its two ways to number classes."""

from pathlib import Path

IMAGE_SUFFIX = "_leftImg8bit"
TRAINED = (7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33)
"""The label id of each training id. Scores leave out the other label ids."""
LABEL_IDS = range(34)
_LABELS = ("_gtFine_labelIds", "_gtCoarse_labelIds")
_TRAINING = ("_gtFine_labelTrainIds", "_gtCoarse_labelTrainIds")


def predicts_label_ids(count: int) -> bool:
    """A 35th class is the licence plate, which no mask holds."""
    return count in (len(LABEL_IDS), len(LABEL_IDS) + 1)


def mask_suffixes(count: int) -> tuple[str, ...]:
    """The files that suit a model with this many classes, the best first."""
    if predicts_label_ids(count):
        return _LABELS
    return _TRAINING[0], _LABELS[0], _TRAINING[1], _LABELS[1]


def holds_training_ids(mask: Path) -> bool:
    return mask.stem.endswith(_TRAINING)


def holds_label_ids(mask: Path) -> bool:
    return mask.stem.endswith(_LABELS)
