"""Warnings for a result that is probably not what the user wants. Each names its cure, in ASCII."""

from collections.abc import Iterator

from segserve.imaging.io.sources import Source
from segserve.pipeline.plan import Plan

_UNUSED_BITS = 4  # Samples of 12 bits in a type of 16 leave this many.
_LARGEST_INPUT = 12  # No network for photos is trained on normalised values beyond this.
_COARSE = 4


def about_request(plan: Plan, source: Source) -> Iterator[str]:
    options, grid = plan.spec.options, source.georeference
    resolution = plan.model.manifest.serve.resolution
    if resolution and not (grid and grid.crs):
        yield f"the image is not georeferenced, so its pixels are taken for the model's {resolution:g} m"
    elif resolution and grid and (metres := max(grid.pixel_metres)) > _COARSE * resolution:
        yield f"the image's pixels are {metres:.4g} m, far coarser than the model's {resolution:g} m"
    if (
        options.output == "polygons"
        and source.has_geo_tags
        and "crs" not in options.model_fields_set
    ):
        yield "these coordinates are pixels, which a GIS would misplace; give crs=source or wgs84"
    if options.format == "tiff" and grid and grid.has_control_points:
        yield "the image is placed by control points, which the result lacks; warp it first"
    if (
        plan.selection.gives_floats
        and plan.selection.range
        and plan.model.network.input.takes_pixels
    ):
        yield "this graph takes bytes, so samples were rounded to 8 bits; use --preprocess opencv"


def about_samples(plan: Plan, greatest: float | None) -> Iterator[str]:
    """`greatest` is the reader's, once it has read the whole image."""
    selection, normalize = plan.selection, plan.model.preprocessor.normalize
    if greatest is None:
        return
    if selection.range == "raw":
        reach = (greatest * normalize.scale + normalize.offset).max()
        if selection.channels == 3 and greatest > 255 and reach > _LARGEST_INPUT:
            yield (
                f"the image's samples reach {greatest:g}, and this model takes them unscaled; if it "
                f"was trained on 8 bits, give range, such as range=0,{greatest:g}"
            )
    elif greatest <= (white := selection.bands.white or 0) >> _UNUSED_BITS:
        likely = 4095 if greatest < 4096 else 2 ** int(greatest).bit_length() - 1
        yield (
            f"the image's samples reach only {greatest:.0f} of {white}, so the model saw it as nearly "
            f"black; give range, such as range=0,{likely}"
        )
