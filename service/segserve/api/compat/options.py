"""The options of /segment in other servers' protocols, whose replies have a fixed shape."""

from collections.abc import Collection, Mapping
from typing import Any

from starlette.requests import Request

from segserve.errors import BadOption, quoted
from segserve.models.model import Model
from segserve.options import DECIDING, Options

Pairs = list[tuple[str, Any]]
DESCRIPTION = f"These options of /segment may go here or in the query: {', '.join(DECIDING)}."


def given_in(request: Request, body: Mapping[str, Any] | None = None) -> Pairs:
    """The options in the query and the body. Other names are the protocol's own, or a proxy's."""
    pairs = [*request.query_params.multi_items(), *(body or {}).items()]
    return [(name, value) for name, value in pairs if name in Options.model_fields]


def read(pairs: Pairs, model: Model, honoured: Collection[str] = DECIDING) -> Options:
    """Refuse any option that the protocol would otherwise have to ignore."""
    options = Options.read(pairs)
    if options.model not in (None, model.name, f"{model.name}@{model.version}"):
        raise BadOption(
            f"model does not apply here, where the route gives {quoted(model.name)}; leave it out"
        )
    ignored = [name for name in options.changed if name not in ("model", *honoured)]
    if ignored:
        raise BadOption(
            f"{ignored[0]} does not apply here, since this protocol fixes the reply's shape; use /segment"
        )
    return options


def require_semantic(model: Model) -> None:
    task = model.predictor.task
    if task != "semantic":
        raise BadOption(
            f"this protocol holds only semantic masks, and {quoted(model.name)} is for the task "
            f"{task}; use /segment"
        )
