"""The recipe in docs/video.md, run as it is written."""

import re
import shlex

import numpy as np
from PIL import Image

from parts import PORTRAIT, ROOT, videos
from parts.commands import segment


def test_blurring_a_background(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    photo = np.asarray(Image.open(PORTRAIT / "astronaut.jpg").resize((256, 256)))
    (tmp_path / "clips").mkdir()
    for path in (tmp_path / "talk.mp4", tmp_path / "clips/walk.mov"):
        videos.write(path, [photo] * 3)
    page = (ROOT / "docs/video.md").read_text(encoding="utf-8")
    commands, program = re.findall(r"```\w+\n(.*?)```", page, re.S)[:2]
    for line in commands.splitlines():
        segment(*shlex.split(line.removeprefix("segserve segment")))
    names = {}
    exec(program, names)

    face, flag = np.s_[45:75, 100:125], np.s_[10:70, 5:45]
    before, after = (videos.read(name)[1][2] for name in ("talk.mp4", "blurred/talk.mp4"))
    change = np.abs(after - before.astype(int))
    assert change[face].mean() < 6 < 15 < change[flag].mean()
    mask = videos.read("masks/walk.mkv", "gray")[1][2]
    alpha = videos.read("clear.webm", "rgba")[1][2][..., 3]
    assert mask[face].min() == 1 and mask[flag].max() == 0
    assert alpha[face].min() > 240 and alpha[flag].mean() < 10
    assert np.allclose(names["areas"], [mask.mean()] * 3, atol=0.01)
