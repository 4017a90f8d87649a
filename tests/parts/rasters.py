"""GeoTIFFs as GDAL writes them, and results as rasterio reads them."""

import cv2
import numpy as np
import rasterio
from affine import Affine
from rasterio import features

from parts.graphs import UNSCALED, Net

UTM = {"crs": "EPSG:32633", "transform": Affine(0.5, 0, 500_000, 0, -0.5, 4_650_000)}


def geotiff(pixels, tags=None, mask=None, colormap=None, colorinterp=None, **profile):
    """`pixels` are (height, width, bands)."""
    planes = np.atleast_3d(pixels).transpose(2, 0, 1)
    count, height, width = planes.shape
    with rasterio.MemoryFile() as file:
        with file.open("GTiff", width, height, count, dtype=planes.dtype, **UTM | profile) as out:
            if colorinterp:
                out.colorinterp = [rasterio.enums.ColorInterp[name] for name in colorinterp]
            if colormap:
                out.write_colormap(1, colormap)
            out.write(planes)
            out.update_tags(**tags or {})
            if mask is not None:
                out.write_mask(mask)
        return file.read()


def opened(data):
    """A TIFF's bands, and its profile with its colour table and band names."""
    with rasterio.MemoryFile(data) as file, file.open() as dataset:
        paletted = dataset.colorinterp[0].name == "palette"
        more = {"colors": dataset.colormap(1) if paletted else None, "names": dataset.descriptions}
        return dataset.read(), dict(dataset.profile) | more


def rasterised(collection, shape, transform=None):
    """Each feature's class where it covers a pixel's centre, and 255 elsewhere."""
    shapes = [(f["geometry"], f["properties"]["class_id"]) for f in collection["features"]]
    return features.rasterize(
        shapes, shape, fill=255, transform=transform or Affine.identity(), dtype="uint8"
    )


def brightest_band(folder, count, transforms=(UNSCALED,), **serve):
    return Net((None, count, None, None)).mix(np.eye(count)).save(folder, transforms, **serve)


def blobs(width, height, classes=3, cell=9, seed=0):
    """Class ids in irregular patches, with holes and specks."""
    coarse = np.random.default_rng(seed).random((height // cell + 2, width // cell + 2, classes))
    planes = [
        cv2.resize(plane, (width, height), interpolation=cv2.INTER_CUBIC) for plane in coarse.T
    ]
    return np.argmax(planes, axis=0).astype(np.uint8)


def painted(ids):
    """The image of which a model of the brightest colour makes these ids. No sample is zero."""
    return (np.eye(3, dtype=np.uint8) * 200 + 20)[ids]
