"""What a release offered, every later one offers too. Adding to it needs no change here."""

import json
import shutil

import pytest

import segserve
from parts import ROOT
from parts.pictures import agreement, decode
from parts.release import current_surface, request_for

RELEASED = ROOT / "tests/released"
FOLDERS = sorted(RELEASED.glob("*/models/*"))
REMOVED = [".features[].properties.id"]  # CHANGELOG.md has the upgrade step of each.


def test_nothing_that_programs_depend_on_is_lost(tmp_path):
    records = [path.read_text().splitlines() for path in RELEASED.glob("*/surface.txt")]
    promised = {line for record in records for line in record}
    lost = promised - current_surface(tmp_path)
    assert promised and [line for line in sorted(lost) if not any(x in line for x in REMOVED)] == []


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda path: f"{path.parts[-3]}-{path.name}")
def test_folder_that_a_release_wrote_gives_the_mask_that_it_gave(folder, tmp_path):
    release, model = folder.parents[1], segserve.load(folder)
    photo, options = request_for(folder.name)
    if (release.name, folder.name) == ("215d358", "added-hf-maskformer"):
        # Its queries claim almost no pixel, so it takes the upgrade step in CHANGELOG.md.
        with pytest.raises(segserve.SegserveError, match="task: "):
            model.segment(photo)
        with (shutil.copytree(folder, tmp_path / "m") / "serve.yaml").open("a") as file:
            file.write("task: semantic\n")
        model = segserve.load(tmp_path / "m")
    model.save(photo, tmp_path / "mask.png", **options)
    mask = decode((tmp_path / "mask.png").read_bytes())
    wanted = decode((release / f"masks/{folder.name}.png").read_bytes())
    assert wanted.min() < wanted.max() and agreement(mask, wanted) >= 0.9998
    names = json.loads((release / "classes.json").read_text())[folder.name]
    assert [item.name for item in model.classes] == names
