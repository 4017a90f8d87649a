"""What an image's place on a map means for a request: its coordinates, its scale and its nodata."""

from segserve.errors import BadOption
from segserve.geometry import Size
from segserve.imaging.io.source import Source
from segserve.imaging.preprocess.geometry_ops import GeometryOp, Stretch
from segserve.options import Options

_COARSE, _MOST_ENLARGED = 4, 64
_IN_PIXELS = "For the image's own coordinates, give crs=pixels"


def with_crs(options: Options, source: Source) -> Options:
    """Polygons of a raster are in its CRS unasked, since a GIS would take pixels for degrees."""
    if options.output == "polygons" and not options.crs:
        options = options.model_copy(update={"crs": "source" if source.is_placed else "pixels"})
    if source.unread_georeference and (options.on_ground or options.format == "tiff"):
        other = _IN_PIXELS if options.on_ground else "For a plain mask, use format=png"
        raise BadOption(
            f"the result would lose the image's georeference: {source.unread_georeference}. {other}"
        )
    if options.on_ground:
        _check_crs(source, options)
    return options


def _check_crs(source: Source, options: Options) -> None:
    grid = source.georeference
    if grid and grid.has_control_points:
        raise BadOption(
            "the image is placed by control points, and polygons on a map need a grid; warp it "
            f"first, as with gdalwarp. {_IN_PIXELS}"
        )
    if not (grid and grid.crs):
        raise BadOption(
            f"crs={options.crs} needs an image with a CRS and a transform, and this one has "
            f"{'no CRS; put a .prj file beside it' if grid else 'none'}. {_IN_PIXELS}"
        )
    if options.crs == "wgs84" and not grid.on_earth:
        raise BadOption("the image's CRS is a local grid with no longitudes; use crs=source")


def has_nodata(source: Source, options: Options) -> bool:
    """A photo's alpha is dropped, as in training. A raster's says where it has data."""
    bands = source.bands
    as_raster = source.is_placed or options.format == "tiff"
    declared = source.has_mask or bands.nodata is not None or bands.dtype.kind == "f"
    return declared or (as_raster and bands.alpha is not None)


def resampling(
    source: Source, size: Size, resolution: float | None, pixel_size: float | None
) -> tuple[GeometryOp, ...]:
    """The resize that gives an image the model's scale."""
    if not resolution:
        if pixel_size:
            raise BadOption("pixel_size applies only to a model with a resolution; leave it out")
        return ()
    metres = (pixel_size, pixel_size) if pixel_size else _pixel_metres(source, resolution)
    if not max(metres) <= (_MOST_ENLARGED if pixel_size else _COARSE) * resolution:
        anyway = not pixel_size and max(metres) <= _MOST_ENLARGED * resolution
        raise BadOption(
            f"the image's pixels are {max(metres):.4g} m, far coarser than the model's "
            f"{resolution:g} m; use finer imagery, or mend resolution in serve.yaml, which is in metres"
            + (f". To enlarge it anyway, give pixel_size={max(metres):.6g}" if anyway else "")
        )
    after = Size(
        *(max(1, round(side * step / resolution)) for side, step in zip(size, metres, strict=True))
    )
    return (Stretch(size, after, "BOX"),) if after != size else ()


def _pixel_metres(source: Source, resolution: float) -> tuple[float, float]:
    if source.georeference and source.georeference.crs:
        return source.georeference.pixel_metres
    unread = source.unread_georeference
    cause = (
        f"its georeference is not read ({unread})" if unread else "it is not georeferenced in a CRS"
    )
    raise BadOption(
        f"the model needs to know the image's scale, and {cause}; give pixel_size in metres. If "
        f"the image is at the model's resolution, that is pixel_size={resolution:g}"
    )
