"""A TIFF gives the same pixels whichever library reads it."""

import io

import numpy as np
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st

from parts.inside import pixels_of
from segserve.errors import UnsupportedImage

LAYOUTS = {
    "grey": (1, {"photometric": "minisblack"}),
    "white is zero": (1, {"photometric": "miniswhite"}),
    "palette": (1, {"photometric": "palette"}),
    "grey and alpha": (2, {"photometric": "minisblack", "extrasamples": ["unassalpha"]}),
    "rgb": (3, {"photometric": "rgb"}),
    "rgba": (4, {"photometric": "rgb", "extrasamples": ["unassalpha"]}),
    "premultiplied": (4, {"photometric": "rgb", "extrasamples": ["assocalpha"]}),
    "cmyk": (4, {"photometric": "separated"}),
}


@settings(max_examples=250)
@given(
    layout=st.sampled_from(list(LAYOUTS)),
    dtype=st.sampled_from([np.uint8, np.uint16]),
    planar=st.booleans(),
    orientation=st.sampled_from([1, 1, 3, 6]),
    grey=st.booleans(),
    storage=st.fixed_dictionaries(
        {
            "byteorder": st.sampled_from("<>"),
            "bigtiff": st.booleans(),
            "compression": st.sampled_from([None, "zlib"]),
            "tile": st.sampled_from([None, (16, 16)]),
        }
    ),
)
def test_reading_by_window_gives_the_pixels_of_reading_whole(
    layout, dtype, planar, orientation, grey, storage
):
    (count, tags), rng = LAYOUTS[layout], np.random.default_rng(0)
    samples = rng.integers(0, np.iinfo(dtype).max, (24, 40, count), dtype).squeeze()
    if layout == "palette":
        tags = tags | {
            "colormap": 257 * rng.integers(0, 256, (3, np.iinfo(dtype).max + 1), np.uint16)
        }
    if planar and count > 1:
        samples, tags = samples.transpose(2, 0, 1), tags | {"planarconfig": "separate"}
    file = io.BytesIO()
    tifffile.imwrite(file, samples, extratags=[(274, "H", 1, orientation)], **tags, **storage)

    def read(by_window):
        try:
            return pixels_of(file.getvalue(), grey, by_window)
        except UnsupportedImage as error:
            assert orientation != 1 or layout in ("premultiplied", "cmyk"), error
            return str(error)

    np.testing.assert_array_equal(read(True), read(False))
