"""The formats that an Accept header prefers (RFC 9110, section 12.5.1)."""

import re

from segserve.formats.outputs import GEOJSON, MEDIA_TYPES, OUTPUTS
from segserve.options import Format, Options

_WEIGHT = re.compile(r";\s*q\s*=\s*(\d+\.?\d*|\.\d+)\s*(?:;|$)")
_REFUSED = -1.0
_UNNAMED = 0.0


def preferred_formats(header: str, media_types: dict[Format, str] = MEDIA_TYPES) -> list[Format]:
    """The formats that the client ranks above some other, most wanted first.

    Equals keep our own order, so a header that ranks nothing leaves each output its default.
    """
    weights: dict[str, float] = {}
    for item in header.lower().split(","):
        media_type = item.partition(";")[0].strip()
        given = _WEIGHT.search(item)
        media_type = MEDIA_TYPES["json"] if media_type == GEOJSON else media_type
        weight = min(float(given[1]), 1.0) if given else 1.0
        if weight == 0:
            weight = _REFUSED
        weights[media_type] = max(weight, weights.get(media_type, _REFUSED))
    # Browsers and Java list HTML beside their favourite images unasked, whatever their user wants.
    if "text/html" in weights:
        return []
    ranks = {form: _weight_of(media_type, weights) for form, media_type in media_types.items()}
    wanted = [form for form, rank in ranks.items() if rank > min(ranks.values())]
    return sorted(wanted, key=lambda form: -ranks[form])


def with_accepted_tiff(options: Options, accepted: list[Format]) -> Options:
    """Set format=tiff if the client wants that most.

    A TIFF takes a photo's alpha for nodata, and needs its georeference, so it is chosen before planning.
    The other formats are chosen afterwards, when it is known which of them can hold the result.
    """
    offered = [form for form in accepted if form in OUTPUTS[options.output].formats]
    if options.format or options.encoding == "array" or offered[:1] != ["tiff"]:
        return options
    return options.model_copy(update={"format": "tiff"})


def _weight_of(media_type: str, weights: dict[str, float]) -> float:
    most_specific_first = (media_type, f"{media_type.partition('/')[0]}/*", "*/*")
    return next((weights[name] for name in most_specific_first if name in weights), _UNNAMED)
