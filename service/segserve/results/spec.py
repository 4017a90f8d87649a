"""What is known of a result before any pixel is decoded."""

from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

import numpy as np

from segserve.geometry import Size
from segserve.imaging.arrays import id_type
from segserve.imaging.classes import Class
from segserve.imaging.io.print_size import Dpi
from segserve.options import Options

if TYPE_CHECKING:
    from segserve.imaging.geo.georeference import Georeference


@dataclass(frozen=True, kw_only=True)
class ResultSpec:
    """The size, place and classes of any result."""

    model: str
    size: Size
    classes: tuple[Class, ...]
    """Every class that can appear, by its id."""
    chosen: tuple[int, ...] | None
    """The ids of the classes that were asked for, unless that is all of them."""
    options: Options
    source: Size
    """The whole image's size."""
    georeference: "Georeference | None"
    """The result's own grid."""
    has_nodata: bool
    """Whether the image may have pixels that hold no data."""
    dpi: Dpi | None

    @property
    def id_dtype(self) -> np.dtype[Any]:
        return id_type(len(self.classes) + self.has_nodata)

    @property
    def nodata_id(self) -> int:
        """What a mask holds where the image has no data. No class has this id."""
        return int(np.iinfo(id_type(len(self.classes) + 1)).max)

    @property
    def ids(self) -> list[int]:
        return list(self.chosen or range(len(self.classes)))

    @property
    def origin(self) -> tuple[int, int]:
        """Where the result's top left corner lies in the image."""
        return self.options.roi[:2] if self.options.roi else (0, 0)

    def common_fields(self) -> dict[str, Any]:
        """The values with which to make either kind of spec."""
        return {field.name: getattr(self, field.name) for field in fields(ResultSpec)}


@dataclass(frozen=True, kw_only=True)
class SemanticSpec(ResultSpec):
    """A result that gives every pixel a class."""

    has_scores: bool
    """Whether there are probabilities behind the labels."""
    multilabel: bool = False
    """Whether a pixel may be in several classes."""
    has_unknown: bool = False
    """Whether the last class is `unknown`, for pixels where no class reaches the threshold."""
    min_area: int = 0
    median: int | None = None
    """The side of the model's median filter on labels."""

    @property
    def sieved(self) -> bool:
        return self.min_area > 1

    @property
    def filtered(self) -> bool:
        """Whether a pixel's label also depends on its neighbours'."""
        return self.sieved or bool(self.median)


@dataclass(frozen=True, kw_only=True)
class InstanceSpec(ResultSpec):
    """A result that lists objects."""

    background_id: int
    """The class of a pixel that is in no instance."""

    def as_semantic(self) -> SemanticSpec:
        """The spec of the mask that painting each instance with its class gives."""
        return SemanticSpec(**self.common_fields(), has_scores=False)


Spec = SemanticSpec | InstanceSpec
