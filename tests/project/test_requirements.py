"""What pyproject.toml declares, against the lists that CI and the images install."""

import re
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from parts import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def declared(*extras):
    lists = [PROJECT["dependencies"], *(PROJECT["optional-dependencies"][e] for e in extras)]
    every = [Requirement(line) for lines in lists for line in lines]
    return [each for each in every if not each.marker or each.marker.evaluate()]


def pins(*names):
    """Each package's versions in these lists, for the images' Python."""
    found = {}
    for name in names:
        for line in (ROOT / f"requirements/{name}.txt").read_text().splitlines():
            pin = Requirement(line)
            if not pin.marker or pin.marker.evaluate({"python_full_version": "3.11.0"}):
                found.setdefault(pin.name, set()).update(Version(s.version) for s in pin.specifier)
    return found


def test_every_dependency_has_a_floor_and_ci_installs_that_very_release():
    lowest = pins("lowest")
    for requirement in declared("geo", "tracing", "video", "webgpu"):
        floors = {Version(s.version) for s in requirement.specifier if s.operator == ">="}
        assert lowest[requirement.name] == floors, f"{requirement}: give it a floor, and make pins"


@pytest.mark.parametrize("target", ["cpu", "openvino", "cuda", "cann"])
def test_an_image_with_every_extra_gets_one_allowed_version_of_each_package(target):
    installed = pins(target, "geo", "tracing", "video")
    assert not [name for name, versions in installed.items() if len(versions) > 1]
    for requirement in declared("geo", "tracing", "video"):
        if requirement.name != "onnxruntime" or target == "cpu":
            assert min(installed[requirement.name]) in requirement.specifier


def test_the_lists_hold_only_names_and_versions():
    for path in (ROOT / "requirements").glob("*.txt"):
        for line in path.read_text().splitlines():
            assert re.fullmatch(r"[\w.-]+==[\w.]+( ; [^/@]+)?", line), path
