"""A plan for a made-up image, so that a bad option is reported once, and not for each file of a batch."""

from dataclasses import replace

import numpy as np

from segserve.geometry import Size
from segserve.imaging.geo.extra import require_geo
from segserve.imaging.io.bands import check_count
from segserve.imaging.io.opening import ArraySource
from segserve.options import Options
from segserve.predictors.frame_state import Carried
from segserve.predictors.predictor import Predictor, Request
from segserve.results.spec import Spec
from segserve.settings import Settings


def example_spec(predictor: Predictor, options: Options, settings: Settings) -> Spec:
    """The spec that these options give. Options that depend on the image are not checked."""
    channels, size = predictor.input.spec.channels, Size(64, 64)
    if options.bands:
        check_count(options.bands, channels)
    if options.on_ground:
        require_geo("crs")
    about_image: dict[str, object] = {"roi": None, "crs": None, "bands": (1,) * channels}
    if "points" in predictor.options:
        about_image |= {"negative_points": None, "boxes": None}
    suited = options.model_copy(update=about_image | predictor.example_options(size))
    source = ArraySource(np.zeros(size.shape, np.uint8))
    carried = Carried(size) if options.smooth else None
    spec = predictor.plan(Request(source, suited, settings, carried=carried)).spec
    return replace(spec, options=options.model_copy(update={"output": spec.options.output}))
