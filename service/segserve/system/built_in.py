"""Where the built-in model and its photo are."""

from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
_IN_CHECKOUT = _PACKAGE.parents[1] / "model_store/portrait"
# The wheel carries a copy of the checkout's folder, which an editable install reads in place.
BUILT_IN = next(
    (p for p in (_PACKAGE / "portrait", _IN_CHECKOUT) if p.is_dir()), _PACKAGE / "portrait"
)
SAMPLE_PHOTO = BUILT_IN / "astronaut.jpg"
