"""Flags that several commands share. Settings and options are declared elsewhere, once."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from segserve.errors import SetupError, explain
from segserve.geometry import Size, parse_size
from segserve.imaging.classes import Class
from segserve.imaging.preprocess.transforms import Normalize
from segserve.options import USES, Options
from segserve.settings import SERVER_ONLY, Settings, flag, variable
from segserve.tools.dataset.label_map import LabelMap
from segserve.tools.dataset.truth import Truth

SWITCH: dict[str, Any] = {"nargs": "?", "const": "true"}
MODEL_HELP = "a model folder, or a name in the store"


def add_settings(parser: ArgumentParser, server: bool) -> None:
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


def add_mask_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--mask-suffix", metavar="TEXT", help="what follows an image's name in its mask's")
    add(
        "--label-map",
        action="append",
        metavar="VALUE=CLASS,...",
        help="the class of each number, range or colour in the masks, as in 1-254=1,255=ignore",
    )
    add(
        "--reduce-zero-label",
        action="store_true",
        help="the masks count from 1, and 0 is ignored; for numbers that --label-map does not name",
    )
    add(
        "--ignore-index",
        type=int,
        metavar="ID",
        help="the value of unlabelled pixels (default: 255, unless --label-map names it)",
    )


def truth_from(
    arguments: Namespace, images: Path, masks: Path, classes: tuple[Class, ...]
) -> Truth:
    entries = ",".join(arguments.label_map or ())
    flags = LabelMap.parse(entries, arguments.reduce_zero_label, arguments.ignore_index, classes)
    return Truth.find(images, masks, arguments.mask_suffix, flags, classes)
