"""What a release offered, every later one offers too. Adding to it needs no change here."""

import json
import shutil

import pytest

import segserve
from parts import ROOT
from parts.pictures import agreement, decode
from parts.release import SAMPLE, current_surface

RELEASED = ROOT / "tests/released"
REMOVED = [".features[].properties.id"]  # CHANGELOG.md has the upgrade step of each.


def test_nothing_that_programs_depend_on_is_lost(tmp_path):
    records = [path.read_text().splitlines() for path in RELEASED.glob("*/surface.txt")]
    promised = {line for record in records for line in record}
    lost = promised - current_surface(tmp_path)
    assert promised and [line for line in sorted(lost) if not any(x in line for x in REMOVED)] == []


@pytest.mark.parametrize("folder", sorted(RELEASED.glob("*/models/*")), ids=lambda path: path.name)
def test_folder_that_a_release_wrote_gives_the_mask_that_it_gave(folder, tmp_path):
    release, model = folder.parents[1], segserve.load(folder)
    if folder.name == "added-hf-maskformer":
        # Its queries claim almost no pixel, so it takes the upgrade step in CHANGELOG.md.
        with pytest.raises(segserve.SegserveError, match="task: "):
            model.segment(SAMPLE)
        with (shutil.copytree(folder, tmp_path / "m") / "serve.yaml").open("a") as file:
            file.write("task: semantic\n")
        model = segserve.load(tmp_path / "m")
    result = model.segment(SAMPLE)
    wanted = decode((release / f"masks/{folder.name}.png").read_bytes())
    assert wanted.min() < wanted.max() and agreement(result.mask, wanted) >= 0.9998
    names = json.loads((release / "classes.json").read_text())[folder.name]
    assert [item.name for item in result.classes] == names
