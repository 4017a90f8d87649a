"""The predictor of instance models, and what it shares with that of prompted ones."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from segserve.context import RequestContext
from segserve.errors import BadOption, ModelError, quoted
from segserve.geometry import Size, Window
from segserve.imaging.arrays import Array
from segserve.imaging.classes import Class
from segserve.imaging.io.bands import BandSelection
from segserve.imaging.preprocess.geometry_ops import GeometryOp, size_after
from segserve.imaging.scores import PIECE_BYTES
from segserve.imaging.tiles import Grid, checked_stride
from segserve.predictors import placement, planning
from segserve.predictors.instances import tiling
from segserve.predictors.instances.family import Criteria, Decoding, Family
from segserve.predictors.instances.frame import Frame
from segserve.predictors.predictor import Decoded, Plan, Predictor, Request
from segserve.results.instances import Instance, Instances
from segserve.results.semantic import Layer
from segserve.results.spec import InstanceSpec
from segserve.runtime.graph.verify import finite
from segserve.settings import Settings

_MASK_BYTES = 5  # Making one mask takes this much for each pixel of the photo.
_MOST_SHRUNK = 8  # A raster that is shrunk this many times has lost its small objects.


def with_background(model: Predictor) -> tuple[Class, ...]:
    """The classes, with one for the pixels that are in no instance."""
    if model.has_background:
        return model.classes
    # An object's class may have the usual name, and `classes` must be able to choose it.
    is_taken = any(item.name == "background" for item in model.classes)
    name = "no instance" if is_taken else "background"
    return (*model.classes, Class(len(model.classes), name, (0, 0, 0)))


def instance_spec(model: Predictor, request: Request, window: Window) -> InstanceSpec:
    count = len(model.classes)
    classes = with_background(model)
    foreground = range(1 if model.has_background else 0, count)
    common = planning.result_spec(model.name, request, window, window.size, classes, foreground)
    rest = 0 if model.has_background else count
    spec = InstanceSpec(**common.common_fields(), background_id=rest)
    if request.options.classes and rest in spec.ids:
        raise BadOption(
            f"classes chooses instances, and {quoted(classes[rest].name)} is what lies in none; "
            f"leave it out, or take output=mask, where its id is {rest}"
        )
    return spec


def frame_of(
    model: Predictor,
    size: Size,
    floats: bool,
    settings: Settings,
    resampling: tuple[GeometryOp, ...] = (),
) -> Frame:
    """How a picture of this size reaches the network. Raises if a step breaks the limit on images."""
    own = model.input.preprocessor.ops(size_after(size, resampling), floats or bool(resampling))
    frame = Frame(size, (*resampling, *own))
    for op in frame.ops:
        planning.check_size("the model's transforms make this image", op.after, settings)
    return frame


def network_bytes(model: Predictor, frame: Frame) -> int:
    floats = 2 * frame.fed.pixels + 2 * max((op.floats_held for op in frame.ops), default=0)
    return 4 * model.input.spec.channels * floats + model.network.footprint.peak(frame.fed)


@dataclass(frozen=True)
class OneRun:
    """A plan for one run of the network on the whole window."""

    spec: InstanceSpec
    window: Window
    selection: BandSelection
    frame: Frame
    network_bytes: int

    @staticmethod
    def of(model: Predictor, request: Request, resampling: tuple[GeometryOp, ...] = ()) -> "OneRun":
        source = request.source
        settings = request.settings
        window = planning.window_of(source.size, request.options)
        selection = model.input.select(source, request.options)
        planning.check_size(
            "the image is", window.size if source.on_disk else source.size, settings
        )
        frame = frame_of(model, window.size, selection.gives_floats, settings, resampling)
        spec = instance_spec(model, request, window)
        return OneRun(spec, window, selection, frame, network_bytes(model, frame))

    @property
    def mask_bytes(self) -> int:
        return _MASK_BYTES * self.window.size.pixels + PIECE_BYTES

    def kept(
        self, found: Iterable[Instance], valid: Array | None, context: RequestContext
    ) -> list[Instance]:
        """The instances that `classes` and `min_area` leave, with no nodata in their masks."""
        ids = set(self.spec.ids)
        least = self.spec.options.min_area or 0
        instances = []
        with context.timed("postprocess"):
            for instance in found:
                context.check_cancelled()
                mask = instance.mask if valid is None else instance.mask.within(valid)
                only_nodata = instance.mask.pixels and not mask.pixels
                if instance.class_id in ids and mask.pixels >= least and not only_nodata:
                    context.reserve(instance.nbytes)
                    instances.append(replace(instance, mask=mask))
        return instances


def run_network(
    model: Predictor, take_pixels: Callable[[], Array], frame: Frame, context: RequestContext
) -> list[Array]:
    """`take_pixels` hands the window's pixels over, so that they are freed before the network runs."""
    with context.timed("preprocess"):
        preprocessor = model.input.preprocessor
        planes = preprocessor.apply(take_pixels(), frame.ops)
        adjustment = preprocessor.adjustment(planes)
        tensor = model.network.tensor(adjustment(planes) if adjustment else planes)
        del planes
    with context.timed("infer"):
        return model.network.run(tensor, context)


def _of_known_class(instance: Instance, class_count: int) -> Instance:
    if not 0 <= instance.class_id < class_count:
        raise ModelError(
            f"the graph gave the class {instance.class_id}, but the model has {class_count}; "
            "list every class under labels in serve.yaml"
        )
    return instance


def as_floats(outputs: list[Array]) -> list[Array]:
    return [finite(np.ascontiguousarray(output, np.float32)) for output in outputs]


@dataclass(frozen=True, kw_only=True)
class InstancePredictor(Predictor):
    """Finds objects in one run of its network, or in one for each tile."""

    task = "instance"
    family: Family
    decoding: Decoding
    own_sides: tuple[int, int] | None = None
    """For a graph that resizes its own input: its limits on the short side and on the long one."""
    tile: Size | None = None
    stride: Size | None = None
    resolution: float | None = None

    @property
    def options(self) -> frozenset[str]:
        if self.decoding.iou is None:
            return super().options - {"iou"}
        return super().options

    def _why_not(self, option: str) -> str:
        if option == "iou":
            return "this model, whose instances need no non-maximum suppression"
        return super()._why_not(option)

    def example_options(self, size: Size) -> dict[str, object]:
        return {"pixel_size": self.resolution} if self.resolution else {}

    def _plan(self, request: Request) -> Plan:
        options = request.options
        window = planning.window_of(request.source.size, options)
        resampling = placement.resampling(
            request.source, window.size, self.resolution, options.pixel_size
        )
        tile = options.tile or self.tile
        if not isinstance(tile, Size):
            if options.stride:
                raise BadOption("stride applies only with tile; add a tile size")
            return self._plan_one_run(request, resampling)
        # The model's stride belongs to the model's tile.
        stride = checked_stride(tile, options.stride or (None if options.tile else self.stride))
        if window.size.fits(tile) and not self.resolution:
            plan = self._plan_one_run(request)
        else:
            grid = Grid(size_after(window.size, resampling), tile, stride)
            plan = self._plan_tiles(request, window, grid)
        return replace(plan, headers={"X-Tiled": "true"})

    def _plan_one_run(self, request: Request, resampling: tuple[GeometryOp, ...] = ()) -> Plan:
        if request.source.on_disk and not request.options.roi:
            size = request.source.size
            planning.check_size("the image is", size, request.settings, planning.BY_WINDOW)
        run = OneRun.of(self, request, resampling)
        self._check_network(run.frame, request.settings, "send a smaller image, or use tile")
        if request.source.is_placed and not (request.options.tile or self.tile):
            self._check_scale(run.frame)
        # The masks are made while the network's outputs are held, which its peak covers.
        return Plan(
            run.spec,
            run.window,
            run.selection,
            run.network_bytes + run.mask_bytes,
            partial(self._predict, run),
        )

    def _plan_tiles(self, request: Request, window: Window, grid: Grid) -> Plan:
        selection = self.input.select(request.source, request.options)
        spec = instance_spec(self, request, window)
        planning.check_size("a tile is", grid.tile, request.settings, "use a smaller one")
        floats = selection.gives_floats or grid.size != window.size
        frame = frame_of(self, grid.tile, floats, request.settings)
        self._check_network(frame, request.settings, "use a smaller tile")
        find = partial(self._find_in_tile, frame, self.criteria(spec))
        run_bytes = network_bytes(self, frame) + _MASK_BYTES * grid.tile.pixels + PIECE_BYTES
        return tiling.plan(request, tiling.TiledRun(spec, window, selection, grid, find), run_bytes)

    def _check_scale(self, frame: Frame) -> None:
        """A photo's objects are large whatever its size, but a raster's have a size on the ground."""
        start, end = frame.corners
        times = max(frame.size / (end - start))
        if self.own_sides:
            short_side, long_side = self.own_sides
            times *= max(min(frame.fed) / short_side, max(frame.fed) / long_side)
        if times >= _MOST_SHRUNK:
            raise BadOption(
                f"one pass would shrink these {frame.size} pixels of a raster {times:.0f} times, "
                "and small objects would vanish; give tile, the size of the model's training "
                "images, or tile=none to shrink it anyway"
            )

    def _check_network(self, frame: Frame, settings: Settings, fix: str) -> None:
        if not self.family.preprocesses_itself:
            planning.check_network(frame.fed, settings, fix)

    def _predict(
        self, run: OneRun, image: Decoded, wanted: Sequence[Layer], context: RequestContext
    ) -> Instances:
        outputs = run_network(self, image.take, run.frame, context)
        found = self._decode(outputs, run.frame, self.criteria(run.spec), context)
        instances = run.kept(found, image.valid, context)
        instances.sort(key=lambda instance: -instance.score)
        return Instances(run.spec, instances, image.valid)

    def _find_in_tile(
        self, frame: Frame, criteria: Criteria, pixels: Array, context: RequestContext
    ) -> Iterator[Instance]:
        """Other classes come too, or a cut object that one tile mistakes would be kept as a chosen one."""
        outputs = run_network(self, lambda: pixels, frame, context)
        chosen = criteria.classes
        for instance in self._decode(outputs, frame, criteria, context):
            if chosen is None or instance.class_id in chosen:
                yield instance
        if chosen is not None:
            of_any = self._decode(outputs, frame, replace(criteria, classes=None), context)
            yield from (instance for instance in of_any if instance.class_id not in chosen)

    def _decode(
        self, outputs: list[Array], frame: Frame, criteria: Criteria, context: RequestContext
    ) -> Iterator[Instance]:
        """Each instance, in the frame's coordinates, is made on demand."""
        with context.timed("postprocess"):
            found = self.decoding.decode(as_floats(outputs), frame, criteria, context)
        return (_of_known_class(instance, len(self.classes)) for instance in found)

    def criteria(self, spec: InstanceSpec) -> Criteria:
        """A request's options, with the framework's defaults for those that it leaves out."""
        options = spec.options
        min_score = self.decoding.min_score if options.min_score is None else options.min_score
        iou = self.decoding.iou if options.iou is None else options.iou
        return Criteria(min_score, iou or 0, spec.chosen if options.classes else None)
