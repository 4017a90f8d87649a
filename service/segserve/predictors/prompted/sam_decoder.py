"""The layouts of SAM's decoder: what each is fed, in which coordinates, and which mask it answers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from segserve.errors import BadOption, ModelError
from segserve.geometry import Size
from segserve.imaging.arrays import Array
from segserve.imaging.preprocess.preprocessor import Affine
from segserve.predictors.prompted import sam
from segserve.predictors.prompted.prompts import Prompt
from segserve.predictors.prompted.sam import BOX_TOKENS, POINT_TOKENS, DecoderSpec
from segserve.runtime.graph.image_graph import ImageGraph
from segserve.runtime.graph.lookup import Graph
from segserve.runtime.session import Feed
from segserve.runtime.trials import Trials

_PADDING = -1
_CORNER_LABELS = (2, 3)
_ALL_TOKENS = 2**30


@dataclass(frozen=True)
class Decoder:
    """Turns prompts into a decoder's inputs, and its outputs into masks."""

    spec: DecoderSpec
    is_sam_2: bool
    prefers_single_mask: bool = False
    """Whether the model was trained in SAM's one-mask mode alone, as MedSAM was."""

    @property
    def takes_boxes(self) -> bool:
        return self.spec.is_official or "input_boxes" in self.spec.inputs

    @property
    def points_needed(self) -> int | None:
        """How many points a prompt with no box must have, where the graph fixes their number."""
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
        wanted = self.spec.point_count
        given = len(self._points(prompt)[0])
        if wanted not in (None, given):
            raise BadOption(
                f"this model's decoder was exported for exactly {wanted} points, and this prompt "
                f"makes {given}, with any corners and padding; export it with that axis dynamic"
            )

    def feed(self, embeddings: list[Array], *prompts: Prompt) -> Feed:
        """Several prompts must be of one kind, and the graph must take a batch."""
        spec = self.spec
        points, labels = map(np.stack, zip(*map(self._points, prompts), strict=True))
        finest = max(embeddings[index].shape[-1] for index in spec.embeddings.values())
        side = finest if self.is_sam_2 else 4 * finest
        no_mask = np.zeros((1, 1, side, side))
        size = np.array([side, side])
        # A traced graph needs a box to run, and then drops its tokens.
        no_box = np.zeros((1, len(prompts) if self._is_traced else 0, 4))
        boxes = [each.box for each in prompts if each.box is not None]
        values = {
            "point_coords": points,
            "point_labels": labels,
            "mask_input": no_mask,
            "input_masks": no_mask,
            "has_mask_input": np.zeros(1),
            "has_input_masks": np.zeros(1),
            "orig_im_size": size,
            "original_image_size": size,
            "input_points": points[None],
            "input_labels": labels[None],
            "input_boxes": np.reshape(boxes, (1, -1, 4)) if boxes else no_box,
            POINT_TOKENS: np.array([_ALL_TOKENS if len(prompts[0].points) else 0]),
            BOX_TOKENS: np.array([_ALL_TOKENS if boxes else 0]),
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

    def candidates(self, scores: Array, masks: Array, count: int) -> list[tuple[Array, Array]]:
        """The scores and the masks for each of `count` prompts.

        The first of four masks is the one-mask mode's, which SAM skips.
        """
        scores = scores.reshape(count, -1)
        masks = masks.reshape(count, -1, *masks.shape[-2:])
        is_single = scores.shape[1] == 4 and self.prefers_single_mask
        used = slice(1) if is_single else slice(-3, None)
        return list(zip(scores[:, used], masks[:, used], strict=True))


def best(scores: Array, masks: Array) -> tuple[float, Array]:
    """One prompt's answer: the candidate with the highest score."""
    return float(scores.max()), masks[scores.argmax()]


def takes_batches(decoder: Decoder, model: Graph, embeddings: list[Array], trials: Trials) -> bool:
    """Whether clicks get the same answers together as alone. A free axis does not prove that."""
    # With two clicks, an axis of prompts could be mistaken for one of points, or of x and y.
    clicks = [decoder.example(x, y) for x, y in ((30, 20), (100, 60), (70, 110))]
    decode = trials.open(model)
    try:
        together = decode(decoder.feed(embeddings, *clicks))
    except ModelError:
        return False
    alone = zip(*(decode(decoder.feed(embeddings, click)) for click in clicks), strict=True)
    return all(map(_is_stack_of, together, alone))


def _is_stack_of(batch: Array, parts: Sequence[Array]) -> bool:
    stack = np.ravel(parts)
    if batch.size != stack.size:
        return False
    return np.allclose(batch.ravel(), stack, rtol=0, atol=1e-3 * np.abs(stack).max())


def with_optional_box(
    decoder: Decoder, model: Graph, embeddings: list[Array], trials: Trials
) -> tuple[Decoder, Graph]:
    """Some decoders take an empty `input_boxes` for no box. A traced one is edited to do so."""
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


_STEP = 128
_USUAL_SIDES = (1, 256, 512, 1024, 2048)
# The drawn disc, in shares of the input's sides. A click at half or twice its place misses it.
_CENTRE = np.array([0.45, 0.35])
_RADIUS = 0.15
_CLICKS = (_CENTRE, 0.84 * _CENTRE, 1.16 * _CENTRE)
_DISC = (220, 40, 40)
_GROUND = (40, 40, 220)
_LEAST_OVERLAP = 0.5


def read_frame(
    decoder: Decoder, model: Graph, embeddings: list[Array], trials: Trials
) -> Size | None:
    """The frame of the prompts: the size that the encoder's input has in their coordinates.

    It is usually the encoder's own size. But EfficientViT-SAM, for one, encodes 512 pixels and keeps
    SAM's decoder, whose points run to 1024. SAM scales its frame to -1..1 before any layer, so two
    points there show the frame.
    """
    tensor = sam.scaled_points(model)
    if not tensor:
        return None
    feeds = [decoder.feed(embeddings, decoder.example(place, place)) for place in (0, _STEP)]
    try:
        start, end = (sam.value_of(model, tensor, feed, trials).astype(float) for feed in feeds)
    except ModelError:
        return None
    if start.shape[-1:] != (2,) or not start.size:
        return None
    start, end = start.reshape(-1, 2)[0], end.reshape(-1, 2)[0]
    if not np.all(end > start):
        return None
    sides = 2 * _STEP / (end - start)
    # The origin lies at -1, or half a pixel further.
    if not np.all(np.abs(start + 1) < 1.1 / sides + 1e-3):
        return None
    return Size(*(max(1, round(side)) for side in sides.tolist()))


def measure_frames(
    decoder: Decoder, model: Graph, trials: Trials, encoder: ImageGraph, fed: Size, scaling: Affine
) -> list[Size]:
    """The likely frames in which clicks on a drawn disc find it."""
    colours = np.array([_DISC, _GROUND], np.uint8)[..., None, None]
    planes = np.where(_disc(fed), colours[0], colours[1])
    tensor = encoder.input.tensor(planes[: encoder.input.channels], scaling)
    embeddings = encoder.trials.open(encoder.model)({encoder.input.name: tensor})
    decode = trials.open(model)

    def finds_disc(x: float, y: float) -> bool:
        scores, masks = decode(decoder.feed(embeddings, decoder.example(x, y)))
        _, logits = best(*decoder.candidates(scores, masks, 1)[0])
        found = cv2.resize(logits.astype(np.float32), (256, 256)) > 0
        disc = _disc(Size(256, 256))
        return bool((found & disc).sum() > _LEAST_OVERLAP * (found | disc).sum())

    frames = []
    for frame in dict.fromkeys((fed, *(Size(side, side) for side in _USUAL_SIDES))):
        try:
            if all(finds_disc(*(click * frame)) for click in _CLICKS):
                frames.append(frame)
        except ModelError:  # A decoder may fail on a point beyond its frame.
            continue
    return frames


def _disc(size: Size) -> Array:
    x = (np.arange(size.width) + 0.5) / size.width - _CENTRE[0]
    y = (np.arange(size.height) + 0.5) / size.height - _CENTRE[1]
    inside: Array = np.hypot(x[None], y[:, None]) < _RADIUS
    return inside
