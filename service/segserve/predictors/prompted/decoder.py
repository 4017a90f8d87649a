"""The layouts of SAM's decoder: what each is fed for a prompt, and which of its masks is the answer."""

from dataclasses import dataclass

import numpy as np

from segserve.errors import ModelError
from segserve.imaging.arrays import Array
from segserve.predictors.prompted.prompts import Prompt
from segserve.runtime.graph.sam import CORNERS, DecoderSpec
from segserve.runtime.session import Feed

_PADDING, _CORNER_LABELS = -1, (2, 3)


@dataclass(frozen=True)
class Decoder:
    """Turns prompts into a decoder's inputs."""

    spec: DecoderSpec
    is_sam_2: bool

    @property
    def takes_boxes(self) -> bool:
        return self.spec.is_official or "input_boxes" in self.spec.inputs

    def feed(self, embeddings: list[Array], prompt: Prompt) -> Feed:
        spec, points, labels, box = self.spec, prompt.points, prompt.labels, prompt.box
        # SAM was trained with a padding point in place of a missing box. Some graphs add it themselves.
        if spec.is_official:
            pads = box is None and not self.is_sam_2
        else:
            pads = box is None and "input_boxes" in spec.inputs
        if pads:
            points, labels = np.vstack([points, [0, 0]]), np.append(labels, _PADDING)
        elif spec.is_official and box is not None and self.is_sam_2:
            points, labels = np.vstack([box, points]), np.append(_CORNER_LABELS, labels)
        elif spec.is_official and box is not None:
            points, labels = np.vstack([points, box]), np.append(labels, _CORNER_LABELS)
        side = 4 * max(embeddings[index].shape[-1] for index in spec.embeddings.values())
        side //= 4 if self.is_sam_2 else 1
        values = {
            "point_coords": points[None],
            "point_labels": labels[None],
            "mask_input": np.zeros((1, 1, side, side)),
            "has_mask_input": np.zeros(1),
            "orig_im_size": np.array([side, side]),
            "input_points": points[None, None],
            "input_labels": labels[None, None],
            "input_boxes": np.zeros((1, 1, 4)) if box is None else box.reshape(1, 1, 4),
            CORNERS: np.array([0 if box is None else 2]),
        } | {name: embeddings[index] for name, index in spec.embeddings.items()}
        return {
            name: np.ascontiguousarray(values[name], dtype) for name, dtype in spec.inputs.items()
        }


def check_candidates(scores: Array, masks: Array) -> None:
    if masks.ndim < 4 or masks.shape[:-2] != scores.shape:
        raise ModelError(
            f"the decoder's scores have the shape {list(scores.shape)} and its masks "
            f"{list(masks.shape)}; export it without return_extra_metrics, or name each of its outputs"
        )


def best_candidate(scores: Array, masks: Array) -> tuple[float, Array]:
    """Of four, the first is the model's one-mask mode, which its framework leaves out of the choice."""
    scores, masks = scores.ravel()[-3:], masks.reshape(-1, *masks.shape[-2:])[-3:]
    return float(scores.max()), masks[scores.argmax()]
