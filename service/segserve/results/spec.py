"""What is known of a result before any pixel is decoded."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from segserve.geometry import Size
from segserve.imaging.arrays import id_type
from segserve.imaging.classes import Class, Kind
from segserve.imaging.io.print_size import Dpi
from segserve.options import Options

if TYPE_CHECKING:
    from segserve.imaging.geo.georeference import Georeference


@dataclass(frozen=True)
class ResultSpec:
    """The result's size, place and classes, which are known before any pixel is decoded."""

    model: str
    size: Size
    kind: Kind
    classes: tuple[Class, ...]
    """Every class that can appear, `unknown` included."""
    chosen: tuple[int, ...] | None
    options: Options
    source: Size
    """The whole image's size."""
    georeference: "Georeference | None"
    """The result's own grid."""
    has_nodata: bool = False
    """Whether the image may have pixels that hold no data."""
    dpi: Dpi | None = None
    usual_threshold: float = 0.5
    """The model's own, for a request that gives none."""
    median: int | None = None
    """The side of the model's median filter on labels."""
    background_id: int | None = None
    """The class of a pixel that is in no instance. Only a result of instances has one."""

    @property
    def per_instance(self) -> bool:
        return self.background_id is not None

    @property
    def has_scores(self) -> bool:
        """Whether each region has a score."""
        return self.per_instance or self.kind is not Kind.LABELS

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
    def threshold(self) -> float | None:
        return self.options.threshold

    @property
    def origin(self) -> tuple[int, int]:
        """Where the result's top left corner lies in the image."""
        return self.options.roi[:2] if self.options.roi else (0, 0)

    @property
    def sieved(self) -> bool:
        return (self.options.min_area or 0) > 1 and not self.per_instance

    @property
    def filtered(self) -> bool:
        """Whether a pixel's label also depends on its neighbours'."""
        return self.sieved or bool(self.median)
