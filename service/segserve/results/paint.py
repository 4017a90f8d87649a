"""Masks drawn for people to look at."""

import io

import cv2
import numpy as np
from PIL import Image, ImageCms

from segserve.imaging.arrays import Array, row_bands
from segserve.imaging.classes import Color
from segserve.imaging.io.reader import Photo
from segserve.results import instances
from segserve.results.defringe import foreground_colors
from segserve.results.semantic import union
from segserve.results.spec import ResultSpec, SemanticSpec

_BLUR_SIDE = 128  # The background is blurred at this size, so any photo looks alike.
_BLUR_SIGMA = 2
_BLUR_TAPS = (17, 17)  # With under four sigmas a side, their end shows through a sheer subject.
_BLUR_WEIGHTS = np.linspace(0, 1, 256, dtype=np.float32) ** 4 + np.float32(1e-6)
"""How much a pixel counts in the blur, by how much of the background shows in it."""
_RUN = 32  # This many pixels in a row are blended or passed over together.
_BLENDED_RUNS = 2048  # This many stay in the CPU's cache.
# An outline thickens with the picture's long side, but stays thin beside its object's short one.
_PICTURE_PER_LINE = 800
_OBJECT_PER_LINE = 16


def bytes_per_pixel(spec: ResultSpec) -> int:
    """The memory that drawing a picture takes."""
    total = 6  # This holds the picture with its alpha, and the alpha's copies.
    if spec.options.defringe:
        total += 3
    if spec.options.background_image is not None:
        total += 14  # The backdrop is converted to the photo's colour space, and flattened.
    return total


def colored(ids: Array, spec: ResultSpec) -> Array:
    """Nodata is black."""
    return _looked_up(ids, [*(c.color for c in spec.classes), (0, 0, 0)])


def _looked_up(ids: Array, colors: list[Color]) -> Array:
    """A greater id gets the last colour. Four bytes are looked up far faster than three."""
    table = cv2.cvtColor(np.array([colors], np.uint8), cv2.COLOR_RGB2RGBA).view(np.int32).ravel()
    if ids.dtype == np.uint8:
        packed = cv2.LUT(ids, table.take(np.arange(256), mode="clip"))
    else:
        packed = table.take(ids, mode="clip")
    return cv2.cvtColor(packed.view(np.uint8).reshape(*ids.shape, 4), cv2.COLOR_RGBA2RGB)


def overlay(photo: Photo, mask: Array, spec: SemanticSpec) -> Array:
    """Nodata and classes that were not chosen leave the photo as it is."""
    rgb = photo.rgb
    result = np.empty(rgb.shape, np.uint8)
    share = spec.options.opacity
    for rows in row_bands(rgb):
        part = ids = mask[..., rows, :]
        if mask.ndim == 3:  # Where classes overlap, the last one shows.
            ids = np.array(spec.ids[::-1])[part[::-1].argmax(axis=0)]
        cv2.addWeighted(rgb[rows], 1 - share, colored(ids, spec), share, 0, result[rows])
        if spec.chosen or spec.has_nodata or mask.ndim == 3:
            cv2.copyTo(rgb[rows], ~union(part, spec), result[rows])
    return result


def instance_overlay(found: instances.Instances, share: float) -> Array:
    """Each instance is tinted and outlined. With a share of 0, the photo is as it was."""
    assert found.photo
    rgb = found.photo.rgb
    result = rgb.copy()
    if not share:
        return result
    items = list(found.items)
    colors = instances.colors(len(items))
    numbers = found.numbers()
    for rows in row_bands(rgb):
        part = numbers[rows]
        inside = (part > 0) & (part <= len(colors))
        tint = _looked_up(part, [(0, 0, 0), *colors])
        mixed = cv2.addWeighted(rgb[rows], 1 - share, tint, share, 0)
        cv2.copyTo(mixed, inside.view(np.uint8), result[rows])
    # Outlines follow the whole masks, so an instance that lies under a better one still shows.
    colored_instances = zip(items, colors, strict=True)
    for instance, color in sorted(colored_instances, key=lambda pair: pair[0].score):
        if instance.mask.pixels:
            _outline(result, instance.mask, color)
    return result


def _outline(picture: Array, mask: instances.Mask, color: Color) -> None:
    """A black line and a coloured one, just inside the mask. No photo can match both."""
    for_picture = max(picture.shape[:2]) // _PICTURE_PER_LINE
    for_object = min(mask.bounds.size) // _OBJECT_PER_LINE
    width = max(1, min(for_picture, for_object))
    kernel = np.ones((2 * width + 1, 2 * width + 1), np.uint8)
    region = picture[mask.bounds.slices]
    outer = mask.crop()
    for ink in ((0, 0, 0), color):
        inner = cv2.erode(outer, kernel, borderType=cv2.BORDER_CONSTANT, borderValue=(0,))
        for rows in row_bands(region):
            region[rows][outer[rows] > inner[rows]] = ink
        outer = inner


def cutout(photo: Photo, alpha: Array, spec: ResultSpec, foreground: Array | None = None) -> Array:
    """RGBA that holds no picture where it is clear, or RGB over a background.

    `foreground` is the subject's own colours, where the model gives them.
    """
    rgb = photo.rgb if foreground is None else foreground
    background = spec.options.background
    if spec.options.defringe:
        rgb = foreground_colors(rgb, alpha)
    if photo.alpha is not None:
        alpha = cv2.multiply(alpha, photo.alpha, scale=1 / 255)
    if not (background or photo.background):
        result = np.zeros((*alpha.shape, 4), np.uint8)
        for rows in row_bands(rgb):
            rgba = cv2.cvtColor(rgb[rows], cv2.COLOR_RGB2RGBA)
            rgba[..., 3] = alpha[rows]
            cv2.copyTo(rgba, alpha[rows], result[rows])
        return result
    if photo.background:
        result = backdrop(photo.background, photo.profile)
    elif background == "blur":
        result = _blurred(photo, alpha)
    elif background:
        row = np.full(rgb.shape[1:], _in_profile(background, photo.profile), np.uint8)
        result = np.tile(row, (len(rgb), 1, 1))
    _blend(rgb, result, alpha)
    return result


def _blend(front: Array, back: Array, alpha: Array) -> None:
    """Lay `front` over `back`, which is contiguous, in place. Only soft runs need arithmetic."""
    is_solid = alpha == 255
    cv2.copyTo(front, is_solid.view(np.uint8), back)
    layers = front.reshape(-1, 3), back.reshape(-1, 3), alpha.reshape(-1, 1)
    end = alpha.size // _RUN * _RUN
    fronts, backs, alphas = (x[:end].reshape(-1, _RUN, x.shape[1]) for x in layers)
    is_soft = np.packbits(alphas) & ~np.packbits(is_solid.ravel()[:end])
    soft = np.flatnonzero(is_soft.view(np.uint32) > 0)  # A run's 32 bits are tested as one number.
    for start in range(0, len(soft), _BLENDED_RUNS):
        some = soft[start : start + _BLENDED_RUNS]
        backs[some] = _mixed(*(x.take(some, axis=0) for x in (fronts, backs, alphas)))
    if end < alpha.size:
        last_front, last_back, last_alpha = (x[None, end:] for x in layers)
        last_back[:] = _mixed(last_front, last_back, last_alpha)


def _mixed(front: Array, back: Array, alpha: Array) -> Array:
    # OpenCV converts one long row far faster than many short ones.
    weights: Array = cv2.cvtColor(alpha.reshape(1, -1), cv2.COLOR_GRAY2RGB).reshape(front.shape)
    total = np.multiply(front, weights, dtype=np.uint16)
    total += np.multiply(back, ~weights, dtype=np.uint16)
    return cv2.convertScaleAbs(total, alpha=1 / 255)


def backdrop(picture: Photo, profile: bytes | None) -> Array:
    """In the photo's colour space, and white where it is transparent."""
    rgb = _converted(picture.rgb, picture.profile, profile)
    if picture.alpha is None:
        return np.require(rgb, requirements=["W", "C"])
    return _on_white(rgb, picture.alpha)


def _on_white(rgb: Array, alpha: Array) -> Array:
    result = np.empty(rgb.shape, np.uint8)
    for rows in row_bands(rgb):
        # The ink, which is white less the colour, fades with the alpha.
        shares = cv2.cvtColor(alpha[rows], cv2.COLOR_GRAY2RGB)
        cv2.bitwise_not(cv2.multiply(~rgb[rows], shares, scale=1 / 255), result[rows])
    return result


def _converted(rgb: Array, source: bytes | None, target: bytes | None) -> Array:
    """No profile means sRGB."""
    if source == target:
        return rgb
    old, new = (io.BytesIO(p) if p else ImageCms.createProfile("sRGB") for p in (source, target))
    try:
        return np.asarray(ImageCms.profileToProfile(Image.fromarray(rgb), old, new))
    except ImageCms.PyCMSError:  # A viewer ignores such a profile too.
        return rgb


def _blurred(photo: Photo, alpha: Array) -> Array:
    """The subject is left out of the blur, where it would make a halo round itself."""
    height, width = alpha.shape
    factor = min(0.5, _BLUR_SIDE / max(width, height))
    size = max(1, round(width * factor)), max(1, round(height * factor))
    weights = cv2.LUT(~_shrunk(alpha, size), _BLUR_WEIGHTS)
    # A transparent pixel may hold what was erased from the photo, which must not show again.
    small = _shrunk(photo.rgb if photo.alpha is None else _on_white(photo.rgb, photo.alpha), size)
    weighted = small * cv2.cvtColor(weights, cv2.COLOR_GRAY2RGB)
    sums = _gaussian(weighted)
    sums /= cv2.cvtColor(_gaussian(weights), cv2.COLOR_GRAY2RGB)
    # A linear enlargement alone would show facets, and a cubic one is slow at the photo's size.
    doubled = cv2.resize(cv2.convertScaleAbs(sums), None, fx=2, fy=2, interpolation=cv2.INTER_CUBIC)
    return cv2.resize(doubled, (width, height))


def _gaussian(image: Array) -> Array:
    return cv2.GaussianBlur(image, _BLUR_TAPS, _BLUR_SIGMA, borderType=cv2.BORDER_REFLECT)


def _shrunk(image: Array, size: tuple[int, int]) -> Array:
    """Halving is several times as fast as INTER_AREA, and also lets every pixel count."""
    width, height = size
    while image.shape[:2] != (height, width):
        rows, columns = image.shape[:2]
        halved = max(width, (columns + 1) // 2), max(height, (rows + 1) // 2)
        image = cv2.resize(image, halved)
    return image


def _in_profile(color: Color, profile: bytes | None) -> Color:
    """A CSS colour is sRGB, and the result is in the photo's colour space."""
    if not profile or set(color) in ({0}, {255}):
        return color
    red, green, blue = _converted(np.array([[color]], np.uint8), None, profile).ravel().tolist()
    return red, green, blue
