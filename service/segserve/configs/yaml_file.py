"""YAML as exporters and editors write it. It never runs code."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml

from segserve.errors import ModelError

_MOST_VALUES = 500_000


class _Loader(yaml.SafeLoader):
    """Safe YAML, plus the tuples that yaml.dump writes and the escapes that json.dumps writes."""

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        # For a value such as `!!bool maybe`, PyYAML lets Python's own error through.
        try:
            return super().construct_object(node, deep)
        except (AttributeError, LookupError, OverflowError, TypeError, ValueError):
            raise ModelError(
                f"line {node.start_mark.line + 1} has a value that is no valid "
                f"{node.tag.rpartition(':')[2]}; correct it, or put it in quotes if it is text"
            ) from None

    def construct_scalar(self, node: Any) -> str:
        # JSON spells an emoji as two \u escapes, which PyYAML leaves as two surrogates.
        try:
            return super().construct_scalar(node).encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeDecodeError:
            raise ModelError(
                f"line {node.start_mark.line + 1} has half of a \\u escape pair; write the "
                "character itself"
            ) from None


_Loader.add_constructor(
    "tag:yaml.org,2002:python/tuple", _Loader.yaml_constructors["tag:yaml.org,2002:seq"]
)


def read_yaml(path: Path, words: Collection[str] = ()) -> Any:
    """`words` are top-level keys whose values stay text, as `no` or `007` must in labels."""
    try:
        # Given bytes, PyYAML honours a BOM by itself.
        loader = _Loader(path.read_bytes())
        root = loader.get_single_node()
        if root is None:
            return None
        _refuse_bombs(root)
        if isinstance(root, yaml.MappingNode):
            for key, value in root.value:
                if isinstance(key.value, str) and key.value in words:
                    _keep_as_text(value)
        return loader.construct_document(root)
    except yaml.reader.ReaderError as error:
        raise ModelError(
            f"is not UTF-8 text (at byte {error.position}); save it as UTF-8"
        ) from None
    except yaml.MarkedYAMLError as error:
        line = f" on line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ModelError(f"is not valid YAML{line}: {error.problem}") from None
    except RecursionError:
        raise ModelError("is nested too deeply to be a config") from None
    except (OSError, OverflowError, TypeError, ValueError) as error:
        raise ModelError(f"cannot be read: {error}") from None


def _keep_as_text(node: yaml.Node) -> None:
    if isinstance(node, yaml.ScalarNode):
        items = [] if node.tag.endswith(":null") else [node]
    else:
        items = [item[1] if isinstance(item, tuple) else item for item in node.value]
    for item in items:
        if isinstance(item, yaml.ScalarNode):
            item.tag = "tag:yaml.org,2002:str"


def _refuse_bombs(root: yaml.Node) -> None:
    """A few nested aliases can stand for billions of values."""
    todo = [root]
    for _ in range(_MOST_VALUES):
        if not todo:
            return
        node = todo.pop()
        if isinstance(node, yaml.MappingNode):
            todo += [part for pair in node.value for part in pair]
        elif isinstance(node, yaml.SequenceNode):
            todo += node.value
    raise ModelError("expands to too many values; remove its nested aliases")


def write_yaml(path: Path, content: Any) -> None:
    # Users add keys to the file, so its top level must not be written between braces.
    flat = isinstance(content, dict) and not any(
        isinstance(v, list | dict) for v in content.values()
    )
    text = yaml.safe_dump(
        content, allow_unicode=True, sort_keys=False, default_flow_style=False if flat else None
    )
    path.write_text(text, encoding="utf-8")
