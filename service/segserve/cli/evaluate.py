"""Score a model against true masks: mIoU, per-class IoU, accuracy and Dice; or COCO's mask AP."""

import gc
import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from segserve.cli.arguments import add_options, options_from
from segserve.cli.batch import Batch
from segserve.cli.evaluating import baseline
from segserve.cli.evaluating.instance_set import InstanceSet
from segserve.cli.evaluating.scores import Scores, check_csv_target, write_csv
from segserve.cli.evaluating.semantic_set import SemanticSet
from segserve.cli.mask_flags import add_mask_flags
from segserve.errors import SegserveError, SetupError, printable
from segserve.options import DECIDING, USES
from segserve.settings import Settings
from segserve.system.allocator import release_idle_memory
from segserve.system.files import whole_file

# The truth has the whole image's size, and holds no prompts.
_OPTIONS = [
    name
    for name in (*DECIDING, "threshold")
    if name not in ("roi", "size") and USES[name].tasks != ("prompted",)
]


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("images", type=Path, metavar="IMAGES", help="a folder of images, or the root of a list")
    add(
        "masks",
        type=Path,
        metavar="MASKS",
        help="a folder of masks with the same names, a list of 'image mask' lines, or COCO's JSON",
    )
    add_mask_flags(parser)
    add("--per-image", type=Path, metavar="FILE.csv", help="also write each image's scores")
    text = "also score this model, and list the images that got worse"
    add("--baseline", metavar="MODEL", help=text)
    text = "exit with 1 if mIoU or AP is more than this under the baseline's; 0.01 is one point"
    add("--max-drop", type=baseline.drop, metavar="X", help=text)
    add("--json", action="store_true", help="print JSON, not a table")
    add_options(parser, _OPTIONS)
    parser.set_defaults(usage_error=parser.error)


def run(arguments: Namespace, settings: Settings) -> int:
    # An unset variable in a script gives an empty name, which would mean the default model.
    if not arguments.baseline and (arguments.baseline == "" or arguments.max_drop is not None):
        arguments.usage_error("name the model to compare with in --baseline")
    if arguments.baseline and arguments.model == "":
        arguments.usage_error("--model is empty; name the model to compare with --baseline")
    with ExitStack() as stack:
        if arguments.per_image:
            check_csv_target(arguments.per_image)
            sheet = stack.enter_context(whole_file(arguments.per_image))
            sheet.touch()  # A folder that cannot be written is reported before the long part.
        if arguments.baseline:
            scores, earlier = _score_both(arguments, settings)
            change = baseline.change_of(scores, earlier)
        else:
            batch = _load(arguments.model, arguments, settings)
            scores, earlier = _data_set(arguments, batch).score(batch), None
        if arguments.per_image:
            write_csv(sheet, scores, earlier)

    report = scores.report
    if earlier:
        report = report | {"baseline": earlier.report, "change": change}
    heading = "model {model}  version {version}  fingerprint {fingerprint}".format(**report)
    print(
        json.dumps(report, indent=2) if arguments.json else f"{printable(heading)}\n{scores.table}"
    )
    if not earlier:
        return 0
    print(
        baseline.as_text(scores, earlier, change), file=sys.stderr if arguments.json else sys.stdout
    )
    if arguments.max_drop is None:
        return 0
    cause = baseline.why_it_fails(earlier, change, arguments.max_drop)
    if cause:
        print(f"segserve: {cause}", file=sys.stderr)
    return 1 if cause else 0


def _load(model: str | None, arguments: Namespace, settings: Settings) -> Batch:
    """The model before this one has been dropped, since two may not fit in memory together."""
    gc.collect()
    release_idle_memory()
    return Batch(model, options_from(arguments, _OPTIONS), settings)


def _data_set(arguments: Namespace, batch: Batch) -> SemanticSet | InstanceSet:
    if batch.model.predictor.task == "semantic":
        return SemanticSet(arguments, batch)
    return InstanceSet(arguments, batch)


def _score_both(arguments: Namespace, settings: Settings) -> tuple[Scores, Scores]:
    """The baseline is loaded twice, so that models that cannot be compared run no image."""
    with _about_baseline(arguments):
        batch = _load(arguments.baseline, arguments, settings)
        earlier, earlier_task = baseline.Identity.of(batch.model), batch.model.predictor.task
        earlier_set = _data_set(arguments, batch)
    del batch

    batch = _load(arguments.model, arguments, settings)
    if batch.model.predictor.task != earlier_task:
        raise SetupError(
            f"the model's task is {batch.model.predictor.task} and its baseline's is {earlier_task}; "
            "compare models of one task"
        )
    is_gate = arguments.max_drop is not None
    baseline.check_differs(baseline.Identity.of(batch.model), earlier, arguments.baseline, is_gate)
    own_set = _data_set(arguments, batch)
    baseline.check_comparable(own_set, earlier_set)
    scores = own_set.score(batch)
    del batch

    with _about_baseline(arguments):
        batch = _load(arguments.baseline, arguments, settings)
        if baseline.Identity.of(batch.model) != earlier:
            raise SetupError("it changed during the run; run again, with its @VERSION")
        return scores, earlier_set.score(batch)


@contextmanager
def _about_baseline(arguments: Namespace) -> Iterator[None]:
    try:
        yield
    except SegserveError as error:
        raise SetupError(f"--baseline {arguments.baseline}: {error}") from None
