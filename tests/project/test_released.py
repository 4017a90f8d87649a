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

# CHANGELOG.md has the upgrade step of each of these breaks.
REMOVED = [".features[].properties.id", "SEGSERVE_MAX_NETWORK_MEGAPIXELS 4.2"]
SETTLED_BY = {
    "215d358-added-hf-maskformer": "task: semantic",
    "235af8e-prompted-sam-without-config": "preset: sam",
}


def name_of(folder):
    return f"{folder.parts[-3]}-{folder.name}"


def test_nothing_that_programs_depend_on_is_lost(tmp_path):
    records = [path.read_text().splitlines() for path in RELEASED.glob("*/surface.txt")]
    promised = {line for record in records for line in record}
    lost = promised - current_surface(tmp_path)
    assert promised and [line for line in sorted(lost) if not any(x in line for x in REMOVED)] == []


@pytest.mark.parametrize("folder", FOLDERS, ids=name_of)
def test_folder_that_a_release_wrote_gives_the_mask_that_it_gave(folder, tmp_path):
    release, model = folder.parents[1], segserve.load(folder)
    photo, options = request_for(folder.name)
    if name_of(folder) in SETTLED_BY:
        line = SETTLED_BY[name_of(folder)]
        with pytest.raises(segserve.SegserveError, match=line.split()[0]) as refusal:
            model.segment(photo, **options)
        assert refusal.value.code == "ambiguous_model"
        with (shutil.copytree(folder, tmp_path / "m") / "serve.yaml").open("a") as file:
            file.write(f"{line}\n")
        model = segserve.load(tmp_path / "m")
    model.save(photo, tmp_path / "mask.png", **options)
    mask = decode((tmp_path / "mask.png").read_bytes())
    wanted = decode((release / f"masks/{folder.name}.png").read_bytes())
    assert wanted.min() < wanted.max() and agreement(mask, wanted) >= 0.9998
    names = json.loads((release / "classes.json").read_text())[folder.name]
    if folder.name.startswith("prompted"):
        names = ["background", *names]
    assert [item.name for item in model.classes] == names
