"""A JSON file of annotations, as tools write it: read, and checked against the entries it must have."""

import json
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from segserve.errors import SetupError, quoted


class Entry(BaseModel):
    """A part of such a file. Numbers may be written as text, and other keys are not read."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


E = TypeVar("E", bound=Entry)


def read_json(path: Path) -> Any:
    try:
        # Given bytes, this also reads UTF-16, and skips a byte order mark.
        return json.loads(path.read_bytes())
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SetupError(f"{path} is not UTF-8 text; save it in that encoding") from None
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path} is not JSON ({error}); export it again") from None


def validated(kind: type[E], content: object) -> E:
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        problem = error.errors()[0]
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in problem["loc"])
    place = "".join(steps).removeprefix(".")
    if problem["type"] == "missing":
        raise SetupError(f"{place} is missing; add it")
    if problem["type"] == "model_type":
        raise SetupError(f"{place} must hold keys and values; correct it")
    reason = problem["msg"].removeprefix("Value error, ")
    raise SetupError(f"{place} cannot be {quoted(problem['input'])} ({reason}); correct it")
