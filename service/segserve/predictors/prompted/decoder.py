"""The layouts of SAM's decoder: what each is fed for a prompt, and which of its masks is the answer."""

from dataclasses import dataclass, replace

import numpy as np

from segserve.errors import BadOption, ModelError
from segserve.geometry import Size
from segserve.imaging.arrays import Array
from segserve.predictors.prompted import sam
from segserve.predictors.prompted.prompts import Prompt
from segserve.predictors.prompted.sam import BOX_TOKENS, POINT_TOKENS, DecoderSpec
from segserve.runtime.graph.lookup import Graph
from segserve.runtime.session import Feed
from segserve.runtime.trials import Trials

_PADDING, _CORNER_LABELS = -1, (2, 3)
_ALL_TOKENS = 2**30


@dataclass(frozen=True)
class Decoder:
    """Turns prompts into a decoder's inputs, and its outputs into one mask."""

    spec: DecoderSpec
    is_sam_2: bool
    prefers_single_mask: bool = False
    """Whether the model was trained in SAM's one-mask mode alone, as MedSAM was."""

    @property
    def takes_boxes(self) -> bool:
        return self.spec.is_official or "input_boxes" in self.spec.inputs

    @property
    def points_needed(self) -> int | None:
        """For a graph with a fixed number of points, those of a prompt with no box."""
        count = self.spec.point_count
        return count - 1 if count and self._needs_padding else count

    @property
    def _is_traced(self) -> bool:
        return BOX_TOKENS in self.spec.inputs

    @property
    def _needs_padding(self) -> bool:
        """SAM was trained with a padding point in place of a missing box. Most graphs add it."""
        return not self.is_sam_2 if self.spec.is_official else self._is_traced

    def example(self, x: float, y: float) -> Prompt:
        """A click that this decoder takes."""
        count = self.points_needed or 1
        return Prompt(np.full((count, 2), (x, y), float), np.ones(count), None)

    def check(self, prompt: Prompt) -> None:
        wanted, given = self.spec.point_count, len(self._points(prompt)[0])
        if wanted not in (None, given):
            raise BadOption(
                f"this model's decoder was exported for exactly {wanted} points, and this prompt "
                f"makes {given}, with any corners and padding; export it with that axis dynamic"
            )

    def feed(self, embeddings: list[Array], prompt: Prompt) -> Feed:
        spec, box = self.spec, prompt.box
        points, labels = self._points(prompt)
        finest = max(embeddings[index].shape[-1] for index in spec.embeddings.values())
        side = finest if self.is_sam_2 else 4 * finest
        no_mask, size = np.zeros((1, 1, side, side)), np.array([side, side])
        # A traced graph needs a box to run, and then drops its tokens.
        no_box = np.zeros((1, 1 if self._is_traced else 0, 4))
        values = {
            "point_coords": points[None],
            "point_labels": labels[None],
            "mask_input": no_mask,
            "input_masks": no_mask,
            "has_mask_input": np.zeros(1),
            "has_input_masks": np.zeros(1),
            "orig_im_size": size,
            "original_image_size": size,
            "input_points": points[None, None],
            "input_labels": labels[None, None],
            "input_boxes": no_box if box is None else box.reshape(1, 1, 4),
            POINT_TOKENS: np.array([_ALL_TOKENS if len(prompt.points) else 0]),
            BOX_TOKENS: np.array([0 if box is None else _ALL_TOKENS]),
        } | {name: embeddings[index] for name, index in spec.embeddings.items()}
        return {
            name: np.ascontiguousarray(values[name], dtype) for name, dtype in spec.inputs.items()
        }

    def _points(self, prompt: Prompt) -> tuple[Array, Array]:
        """The points and their labels, with the corners or the padding that the graph expects."""
        points, labels, box = prompt.points, prompt.labels, prompt.box
        if box is not None and self.spec.is_official:
            if self.is_sam_2:
                return np.vstack([box, points]), np.append(_CORNER_LABELS, labels)
            return np.vstack([points, box]), np.append(labels, _CORNER_LABELS)
        if box is None and self._needs_padding:
            return np.vstack([points, [0, 0]]), np.append(labels, _PADDING)
        if self._is_traced and not len(points):  # It needs points to run, and drops their tokens.
            count = self.spec.point_count or 1
            return np.zeros((count, 2)), np.full(count, _PADDING)
        return points, labels

    def answer(self, scores: Array, masks: Array) -> tuple[float, Array]:
        """Of four, the first is the model's one-mask mode, which SAM leaves out of the choice."""
        scores, masks = scores.ravel(), masks.reshape(-1, *masks.shape[-2:])
        if len(scores) == 4 and self.prefers_single_mask:
            return float(scores[0]), masks[0]
        scores, masks = scores[-3:], masks[-3:]
        return float(scores.max()), masks[scores.argmax()]


def with_optional_box(
    decoder: Decoder, model: Graph, embeddings: list[Array], trials: Trials
) -> tuple[Decoder, Graph]:
    """Some decoders take an empty `input_boxes` for no box. One that was traced is edited to."""
    if "input_boxes" not in decoder.spec.inputs:
        return decoder, model
    join = sam.box_join(model)
    feed = decoder.feed(embeddings, decoder.example(0, 0))
    try:
        has_answer = trials.open(model)(feed)[0].size > 0
        if has_answer and join:
            # onnxruntime may join the points with the tokens of zero prompts, and add no padding.
            shape = sam.value_of(model, join.box, feed, trials).shape
            has_answer = bool(np.delete(shape, join.axis).all())
    except ModelError:
        has_answer = False
    if has_answer:
        return decoder, model
    if not join:
        raise ModelError(
            "the decoder does not run with an empty input_boxes, and does not join a box to the "
            "points as transformers does; export it with python -m segserve.tools.export_sam"
        )
    added = dict.fromkeys((POINT_TOKENS, BOX_TOKENS), np.dtype(np.int64))
    spec = replace(decoder.spec, inputs=decoder.spec.inputs | added)
    return replace(decoder, spec=spec), sam.with_optional_prompts(model)


def check_candidates(scores: Array, masks: Array, fed: Size) -> None:
    if masks.ndim < 4 or masks.shape[:-2] != scores.shape:
        raise ModelError(
            f"the decoder's scores have the shape {list(scores.shape)} and its masks "
            f"{list(masks.shape)}; export it without return_extra_metrics, or name each of its outputs"
        )
    height, width = masks.shape[-2:]
    if width != height and width * fed.height != height * fed.width:
        raise ModelError(
            f"the decoder's masks are cropped for a photo of {width}x{height}; export one that "
            "gives low_res_masks"
        )
