"""What a model folder says, as one value. models/folder.py reads it from the files."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from segserve.configs import (
    deploy,
    serve,
)
from segserve.configs.config import Config, Scores
from segserve.configs.names import first_file
from segserve.configs.scale import scale_doubt
from segserve.configs.serve import Serve, parse_serve
from segserve.configs.yaml_file import read_yaml, write_yaml
from segserve.errors import ModelError
from segserve.imaging.preprocess.transforms import Normalize
from segserve.options import Task


@dataclass(frozen=True)
class Manifest:
    """What a model folder says: its ONNX file, its exporter's config, and serve.yaml over that."""

    onnx: Path
    config: Config
    serve: Serve
    config_files: tuple[Path, ...] = ()
    """The files that `config` was read from."""
    decoder: Path | None = None
    """The second graph of a prompted model, whose `onnx` is its encoder."""
    misnamed: str | None = None
    """What is wrong with a file that may be meant as a config, and is not read."""

    @property
    def graphs(self) -> tuple[Path, ...]:
        return (self.onnx, self.decoder) if self.decoder else (self.onnx,)

    @property
    def task(self) -> Task:
        """The task that the graph and its config are for. serve.yaml settles it where they do not."""
        stated = self.serve.task
        if self.serve.preset and not self.decoder:
            raise ModelError(
                "preset in serve.yaml is only for a folder with an encoder and a decoder; leave it out"
            )
        if self.config.serves_several_tasks:
            return "semantic" if stated in (None, "semantic") else "instance"
        task: Task = "semantic"
        if self.decoder:
            task = "prompted"
        elif self.config.postprocess.family:
            task = "instance"
        if stated not in (None, task):
            raise ModelError(
                f"task is {stated}, but this graph and its config are for the task {task}; leave it out"
            )
        return task

    @property
    def bgr(self) -> bool:
        return self.serve.channel_order == "bgr" if self.serve.channel_order else self.config.bgr

    @property
    def scores(self) -> Scores | None:
        return self.serve.scores or self.config.scores

    @property
    def labels(self) -> tuple[str, ...]:
        return self.serve.labels or self.config.labels

    @property
    def ambiguity(self) -> str | None:
        """What the config leaves open about preprocessing, and how to settle it."""
        config = self.config
        if self.misnamed:
            return self.misnamed
        if config.assumed:
            return (
                f"{config.source} lists no transforms; list those of training under Deploy. "
                "PaddleSeg's default is transforms: [{type: Normalize}]"
            )
        if config.task_doubt and not self.serve.task:
            return config.task_doubt
        for step in config.steps:
            if isinstance(step, Normalize):
                doubt = scale_doubt(step, self.serve.range)
                if doubt:
                    return f"{config.source}: {doubt}"
        return None

    def write(self, folder: Path, facts: dict[str, object]) -> None:
        """Write it as deploy.yaml and serve.yaml. `facts` are what PaddleSeg records of a graph."""
        deploy.write_deploy(folder, self.config, {"model": self.onnx.name, **facts})
        write_serve(folder, self.serve.over(self.config.serve))


@contextmanager
def about(place: str) -> Iterator[None]:
    """Put the file or folder in front of an error's message."""
    try:
        yield
    except ModelError as error:
        raise ModelError(f"{place}: {error}") from None


@contextmanager
def reading_config(place: str) -> Iterator[None]:
    """A config can hold any value in any place, so whatever trips its reader is the file's fault."""
    with about(place):
        try:
            yield
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise ModelError(f"has a value of the wrong kind ({error})") from None
        except RecursionError:
            raise ModelError("is nested too deeply to be a config") from None


def read_serve(folder: Path, name: str) -> Serve:
    path = first_file(folder, serve.FILES)
    if not path:
        return Serve()
    with reading_config(f"{name}/{path.name}"):
        return parse_serve(read_yaml(path, words=serve.TEXT_KEYS))


def write_serve(folder: Path, settings: Serve) -> None:
    """A file that already says this is left as it is, with its comments."""
    if settings != read_serve(folder, folder.name):
        content = settings.model_dump(mode="json", exclude_defaults=True)
        write_yaml(first_file(folder, serve.FILES) or folder / serve.FILES[0], content)
