"""Flags that several commands share. Settings and options are declared elsewhere, once."""

import re
from argparse import Action, ArgumentError, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import ValidationError

from segserve.errors import SetupError, explain
from segserve.geometry import Size, parse_size
from segserve.imaging.preprocess.transforms import Normalize
from segserve.options import USES, Options
from segserve.settings import SERVER_ONLY, Settings, flag, variable
from segserve.system.files import expand_wildcards

SWITCH: dict[str, Any] = {"nargs": "?", "const": "true"}
MODEL_HELP = "a model folder, or a name in the store"


class _StoreOnce(Action):
    """Refuses a second, different value, where argparse would drop the first in silence."""

    def __call__(
        self,
        parser: ArgumentParser,
        namespace: Namespace,
        values: str | Sequence[Any] | None,
        option_string: str | None = None,
    ) -> None:
        value = self.const if self.nargs == 0 else values
        if self.type is Path and isinstance(value, list):
            value = expand_wildcards(value)
        given = vars(namespace).setdefault("_given", set())
        if self.dest in given and getattr(namespace, self.dest) != value:
            # Neither value is quoted, since it may be a key.
            raise ArgumentError(self, "it is set twice, to different values; give it once")
        given.add(self.dest)
        setattr(namespace, self.dest, value)


def add_flags(parser: ArgumentParser, command: ModuleType, server: bool) -> None:
    """Give a command's parser its own flags, the settings, and the function to `run`."""
    # Before Python 3.14, argparse takes the -1,1 of `--range -1,1` for a flag.
    parser._negative_number_matcher = re.compile(r"-\.?\d")
    parser.register("action", None, _StoreOnce)
    parser.register("action", "store", _StoreOnce)
    parser.register("action", "store_const", partial(_StoreOnce, nargs=0))
    parser.set_defaults(run=command.run)
    command.configure(parser)
    _add_settings(parser, server)


def _add_settings(parser: ArgumentParser, server: bool) -> None:
    group = parser.add_argument_group(
        "settings", f"Each is also a variable, as in {variable('threads')}."
    )
    for name, field in Settings.model_fields.items():
        if server or name not in SERVER_ONLY:
            default = field.default if field.default_factory is None else None
            text = field.description
            if default not in (None, ""):
                text = f"{text} (default: {default})"
            if field.annotation is bool:
                group.add_argument(flag(name), nargs="?", const="true", metavar="BOOL", help=text)
                group.add_argument(
                    flag("no_" + name), dest=name, action="store_const", const="false"
                )
            else:
                group.add_argument(flag(name), metavar=name.split("_")[-1].upper(), help=text)


def settings_from(arguments: Namespace) -> Settings:
    given = {name: getattr(arguments, name, None) for name in Settings.model_fields}
    positional = getattr(arguments, "STORE", None)
    if positional and given["store"] and Path(positional) != Path(given["store"]):
        raise SetupError(
            f"the store is given twice, as {positional} and {given['store']}; give one"
        )
    return Settings.read(**given | {"store": positional or given["store"]})


def add_options(parser: ArgumentParser, names: Iterable[str], with_model: bool = True) -> None:
    if with_model:
        parser.add_argument("--model", help=MODEL_HELP)
    group = parser.add_argument_group("options of POST /segment")
    schemas = Options.model_json_schema()["properties"]
    for name in names:
        choices = schemas[name].get("anyOf", [schemas[name]])[0].get("enum", [name.upper()])
        group.add_argument(
            flag(name),
            type=Path if name == "background_image" else utf8,
            **SWITCH if Options.model_fields[name].annotation is bool else {},
            action="append" if USES[name].is_list else "store",
            metavar="|".join(map(str, choices)),
            help=schemas[name]["description"],
        )


def options_from(arguments: Namespace, names: Iterable[str]) -> Options:
    """A list may be given in several flags, as in several fields over HTTP."""
    fields = []
    for name in names:
        value = getattr(arguments, name)
        parts = value if isinstance(value, list) else [value]
        fields += [(name, part) for part in parts]
    return Options.read(fields)


def add_min_agreement(parser: ArgumentParser) -> None:
    def share(text: str) -> float:
        if not 0 <= float(text) <= 1:
            raise ArgumentTypeError("give a share from 0 to 1, such as 0.99")
        return float(text)

    text = "the share of pixels that must keep their label (default: 0.99)"
    parser.add_argument("--min-agreement", type=share, default=0.99, metavar="SHARE", help=text)


def add_preprocessing(parser: ArgumentParser) -> None:
    parser.add_argument("--size", nargs="+", metavar="WxH", help="the network's input size")
    for name in ("mean", "std"):
        text = f"Normalize's {name}, from 0 to 1 or in the samples' units: one value, or one for each channel"
        parser.add_argument(f"--{name}", nargs="+", metavar="VALUE", help=text)


def utf8(argument: str) -> str:
    """Text as it was typed, which an ASCII locale leaves undecoded."""
    return argument.encode(errors="surrogateescape").decode(errors="surrogateescape")


def listed(words: list[str]) -> list[str]:
    """Items given with spaces or commas between them."""
    return [item.strip() for item in ",".join(words).split(",") if item.strip()]


def size_from(arguments: Namespace) -> Size | None:
    try:
        return parse_size("x".join(listed(arguments.size))) if arguments.size else None
    except ValueError as error:
        raise SetupError(f"--size: {error}") from None


def normalize_from(arguments: Namespace) -> Normalize | None:
    flags = {"mean": arguments.mean, "std": arguments.std}
    given = {name: listed(words) for name, words in flags.items() if words}
    try:
        step = Normalize.model_validate(given)
    except ValidationError as error:
        raise SetupError("--" + explain(error, Normalize.model_fields)) from None
    return step if given else None
