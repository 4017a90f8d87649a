"""The options of /segment in other servers' protocols, whose replies have a fixed shape."""

from collections.abc import Iterable, Mapping
from typing import Any

from starlette.requests import Request

from segserve.errors import BadOption, quoted
from segserve.models.model import Model
from segserve.options import Options

Pairs = list[tuple[str, Any]]
# These change which label each pixel gets, and nothing about how labels are written.
FOR_LABELS = (
    *(
        "page",
        "bands",
        "range",
        "pixel_size",
        "roi",
        "size",
        "tile",
        "stride",
        "blend",
        "flip",
        "scales",
    ),
    *("min_area", "connectivity"),
)
DESCRIPTION = f"These options of /segment may go here or in the query: {', '.join(FOR_LABELS)}."


def given_in(request: Request, body: Mapping[str, Any] | None = None) -> Pairs:
    """The options in the query and the body. Other names are the protocol's own, or a proxy's."""
    pairs = [*request.query_params.multi_items(), *(body or {}).items()]
    return [(name, value) for name, value in pairs if name in Options.model_fields]


def read(pairs: Pairs, model: Model, honoured: Iterable[str] = FOR_LABELS) -> Options:
    """Refuse any option that the protocol would otherwise have to ignore."""
    options, honoured = Options.read(pairs), tuple(honoured)
    if options.model not in (None, model.name, f"{model.name}@{model.version}"):
        raise BadOption(
            f"model does not apply here, where the route gives {quoted(model.name)}; leave it out"
        )
    for name in options.model_dump(exclude_defaults=True, exclude={"model", *honoured}):
        raise BadOption(
            f"{name} does not apply here, since this protocol fixes the reply's shape; use /segment"
        )
    return options
