"""Programs and files from the last release keep working. The JSON files here were written by it."""

import json
from pathlib import Path

import numpy as np
import pytest

import graphtap as gt
from tests.released import interface, stores

HERE = Path(__file__).parent
RELEASED = json.loads((HERE / "interface.json").read_text(encoding="utf-8"))
FINGERPRINTS = json.loads((HERE / "fingerprints.json").read_text(encoding="utf-8"))


def positional(parameters):
    return [p for p in parameters if ":KEYWORD_ONLY" not in p and ":VAR_KEYWORD" not in p]


def test_every_name_is_still_exported():
    assert set(RELEASED["exports"]) <= set(gt.__all__)


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_every_call_still_binds_with_the_same_defaults(name):
    old, new = RELEASED["signatures"][name], interface.signatures()[name]
    assert set(old) <= set(new)
    assert positional(new)[: len(positional(old))] == positional(old)
    assert all("=" in p or ":VAR_" in p for p in set(new) - set(old))


def test_every_error_is_still_caught_by_its_bases():
    new = interface.error_bases()
    for name, bases in RELEASED["errors"].items():
        assert set(bases) <= set(new[name])


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_every_flag_still_takes_what_it_took(command):
    new = interface.flags()[command]
    for flag, kind in RELEASED["flags"][command].items():
        assert set(kind) <= set(new[flag]), flag


def test_returned_objects_keep_the_attributes_that_the_manual_named():
    new = interface.attributes("run")
    lost = {name: set(old) - set(new[name]) for name, old in RELEASED["attributes"].items()}
    assert {name: names for name, names in lost.items() if names} == {}


@pytest.mark.parametrize("case", FINGERPRINTS)
def test_fingerprints_are_the_released_ones_so_unfinished_stores_resume(case):
    assert stores.fingerprints(case, "run") == FINGERPRINTS[case]


def test_layer_metadata_of_version_1_is_read():
    """The file is an export of `Sequential(fc=Linear(2, 2), act=ReLU())`."""
    model = gt.load(HERE / "layers-v1.onnx")
    assert {path: layer.type for path, layer in model.layers.items()} == {
        "model": "Sequential",
        "fc": "Linear",
        "act": "ReLU",
    }
    assert model.parameters["fc.weight"].get_value().tolist() == [[1, 2], [-3, -4]]
    outputs = gt.extract(model, np.ones((1, 2), np.float32)).forward_output
    assert outputs["fc"].get_value().tolist() == [[3.5, -6.5]]
    assert outputs["act"].get_value().tolist() == [[3.5, 0]]
