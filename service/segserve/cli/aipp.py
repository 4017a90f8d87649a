"""Print the Ascend AIPP config for a model, with its atc command as a comment."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace

import numpy as np

from segserve.cli.arguments import MODEL_HELP, add_preprocessing, normalize_from, size_from
from segserve.configs import scale
from segserve.configs.config import Config
from segserve.configs.manifest import about
from segserve.configs.presets import Overrides
from segserve.context import RequestContext
from segserve.errors import SetupError
from segserve.imaging.preprocess.preprocessor import Preprocessor
from segserve.models.store import Store
from segserve.predictors.semantic.load import try_folder
from segserve.runtime.input_spec import InputSpec
from segserve.scheduling.scheduler import Scheduler
from segserve.settings import Settings
from segserve.tools import aipp


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "model", nargs="?", metavar="MODEL", help=f"{MODEL_HELP}; or give the three below"
    )
    add_preprocessing(parser)
    parser.add_argument(
        "--input-format",
        "--input_format",
        choices=("RGB888", "YUV420SP"),
        default="RGB888",
        type=lambda text: text.upper().removesuffix("_U8"),
        help="RGB888 for OpenCV + AIPP (the default), YUV420SP for DVPP + AIPP",
    )
    parser.add_argument("--soc-version", "--soc_version", help="such as Ascend310P3")


def run(arguments: Namespace, settings: Settings) -> int:
    size = size_from(arguments)
    normalize, _ = scale.from_flags(normalize_from(arguments), None)
    if arguments.model:
        location = Store.of(settings).find(arguments.model)
        manifest, name = location.manifest(), location.name
        with RequestContext(Scheduler.of_process(settings)) as context, about(name):
            graph, preprocessor = try_folder(manifest, settings, context)
        onnx = str(manifest.onnx)
        spec = graph.input
        if normalize:
            steps = Overrides(normalize=normalize).apply(Config("", preprocessor.steps)).steps
            preprocessor = replace(preprocessor, steps=steps)
        elif manifest.ambiguity:
            raise SetupError(f"{name}: {manifest.ambiguity}")
    elif arguments.mean and arguments.std and normalize:
        preprocessor = Preprocessor((normalize,))
        onnx = "model.onnx"
        name = "model"
        spec = InputSpec("x", "NCHW", 3, np.dtype(np.float32), 1, (None, None))
    else:
        raise SetupError("name a model, or give --mean, --std and --size")
    size = size or preprocessor.usual_size
    if not size:
        raise SetupError("AIPP needs one input size, and nothing here fixes it; give --size WxH")
    target = aipp.AippTarget(preprocessor, spec, size, arguments.input_format == "YUV420SP")
    print(aipp.config(target, onnx, name, arguments.soc_version))
    return 0
