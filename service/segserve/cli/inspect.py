"""Show what a graph is, and how it will be served."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from segserve.cli.arguments import MODEL_HELP
from segserve.context import RequestContext
from segserve.errors import ModelError, printable
from segserve.models.folder import onnx_files
from segserve.models.store import Store, open_model, provider_for
from segserve.predictors.loading import open_graph
from segserve.predictors.recurrent.network import is_recurrent
from segserve.predictors.semantic.graph.semantic_graph import try_semantic_graph
from segserve.predictors.semantic.graph.tail import tail_operators
from segserve.runtime.graph import summary
from segserve.runtime.graph.image_graph import InputHints
from segserve.scheduling.scheduler import Scheduler
from segserve.settings import Settings


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=f"{MODEL_HELP}, or an .onnx file")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "--nodes", action="store_true", help="list every node, with attributes and shapes"
    )


def run(arguments: Namespace, settings: Settings) -> int:
    path = Path(arguments.model)
    is_graph_file = path.is_file() or (path.suffix.lower() == ".onnx" and not path.is_dir())
    scheduler = Scheduler.of_process(settings)
    if is_graph_file:
        report = _file(path, arguments.nodes, settings, scheduler)
    else:
        report = _folder(arguments.model, arguments.nodes, settings, scheduler)
    if arguments.json:
        print(to_json(report, indent=2, inf_nan_mode="null", ensure_ascii=True).decode())
    else:
        print(*map(printable, _lines(report)), sep="\n")
    return 0


def _file(path: Path, with_nodes: bool, settings: Settings, scheduler: Scheduler) -> dict[str, Any]:
    with RequestContext(scheduler) as context:
        graph, trials = open_graph(path, settings, context)
        report = summary.describe(graph, tail_operators(graph, None), with_nodes)
        if is_recurrent(path):
            about = {"task": "semantic", "notes": ["recurrent matting, which needs no config"]}
            return report | {"serving": about, "problem": None}
        try:
            found = try_semantic_graph(graph, InputHints(), trials)
        except ModelError as error:
            return report | {"serving": None, "problem": str(error)}
    serving = {"input": found.input.describe(), "classes": found.output.classes, **found.describe()}
    return report | {"serving": serving, "problem": found.ambiguity}


def _folder(
    model: str, with_nodes: bool, settings: Settings, scheduler: Scheduler
) -> dict[str, Any]:
    folder = Path(model)
    try:
        location = Store.of(settings).find(model)
        folder = location.folder
        manifest = location.manifest()
    except ModelError as error:
        folder = folder if folder.is_dir() else Store.of(settings).scan()[model]
        files = onnx_files(folder)
        if len(files) != 1:
            raise
        return _file(files[0], with_nodes, settings, scheduler) | {"problem": str(error)}
    with RequestContext(scheduler) as context:
        graph = open_graph(manifest.onnx, settings, context)[0]
    tail = tail_operators(graph, manifest.serve.graph_output)
    report = summary.describe(graph, tail, with_nodes)
    try:
        loaded = open_model(model, settings, provider_for(settings, model), scheduler)
    except ModelError as error:
        return report | {"serving": None, "problem": str(error)}
    return report | {"serving": loaded.describe(), "problem": loaded.ambiguity}


def _lines(report: dict[str, Any], indent: str = "") -> Iterator[str]:
    for key, value in report.items():
        if value in (None, "", [], {}):
            continue
        if key == "serving":
            yield "serving"
            yield from _lines(value, "  ")
        elif isinstance(value, list) and isinstance(value[0], dict):
            for index, item in enumerate(value):
                heading = key if index == 0 else ""
                yield f"{indent + heading:<14}{_inline(item)}"
        else:
            yield f"{indent + key:<13} {_inline(value)}"


def _inline(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(
            f"{key} {item}" for key, item in value.items() if item not in (None, "", {})
        )
    return ", ".join(map(str, value)) if isinstance(value, list) else str(value)
