"""Which of the folders in a source is the model that `segserve add` copies."""

from pathlib import Path

from segserve.configs import manifest, serve
from segserve.configs.names import first_file, is_like
from segserve.errors import ModelError, SetupError
from segserve.models.store import is_any_model, location_at
from segserve.models.versions import version_number
from segserve.runtime.graph import lookup
from segserve.tools.install.staging import credits_in


def model_in(root: Path) -> Path:
    visible = (
        p
        for p in sorted(root.rglob("*"))
        if not any(n.startswith((".", "__MACOSX")) for n in p.relative_to(root).parts)
    )
    folders = [root, *filter(Path.is_dir, visible)]
    found = [folder for folder in folders if is_any_model(folder) or manifest.paddle_graph(folder)]
    outermost = [folder for folder in found if not set(folder.parents) & set(found)]
    if len(outermost) == 1:
        return outermost[0]
    if outermost:
        names = ", ".join(str(folder.relative_to(root)) for folder in outermost)
        raise SetupError(f"the source holds several models ({names}); add one folder at a time")
    if any(root.rglob("*.pdparams")):
        raise SetupError(
            f"the source is a training checkpoint, not an export; in PaddleSeg, run {lookup.EXPORT}"
        )
    raise SetupError("the source holds no .onnx file and no Paddle export")


def as_served(path: Path, scratch: Path) -> Path:
    """For a model with versions, or a graph in one: links to all that a server would read for it."""
    if path.is_file() and version_number(path.absolute().parent.name) is None:
        return path
    location = location_at(path if path.is_dir() else path.absolute().parent, None)
    folder, shared = location.folder, location.shared
    if not (shared and manifest.has_graph(folder)):
        return path
    doubt = manifest.misnamed(shared, None)
    if doubt:
        raise ModelError(f"in the source, {doubt}")
    inherited = credits_in(shared)
    graphs = manifest.onnx_files(folder) if path.is_dir() else [path]
    has_metadata = len(graphs) == 1 and manifest.read_metadata(graphs[0], location.name)
    if not (manifest.config_file(folder) or has_metadata):
        configs = manifest.CONFIG_NAMES
        inherited += [p for p in shared.iterdir() if any(is_like(p.name, c) for c in configs)]
    if not first_file(folder, serve.FILES):
        inherited += filter(None, [first_file(shared, serve.FILES)])
    scratch.mkdir()
    for file in (*folder.iterdir(), *inherited):
        if file.exists() and not (scratch / file.name).exists():
            (scratch / file.name).symlink_to(file.absolute())
    return scratch if path.is_dir() else scratch / path.name
