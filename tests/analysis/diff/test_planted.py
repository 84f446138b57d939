"""Bugs planted in a CNN and a transformer from PyTorch, with every inner name scrambled."""

import functools

import numpy as np
import pytest

import graphtap as gt
from harness.planting import BUGS, plant, scrambled

torch = pytest.importorskip("torch")

from harness import port_networks as networks  # noqa: E402

NAMES = ["cnn", "transformer"]


@functools.cache
def exported(name, dynamo=False):
    module, inputs = networks.network(name)
    return networks.export(module, inputs, dynamo), networks.arrays(inputs)


@functools.cache
def reference(name):
    return gt.load(exported(name)[0])


def outcome(name, kinds, seed):
    """The planted nodes and the culprits. None if the network has no place for a bug."""
    (b, inputs), planted, random = exported(name), [], np.random.default_rng(seed)
    for kind in kinds:
        if (found := plant(b, kind, inputs, random, planted)) is None:
            return None
        b, planted = found[0], [*planted, found[1]]
    b, names = scrambled(b, random)
    culprits = gt.diff(reference(name), b, inputs).culprits
    return {names[node] for node in planted}, {culprit.node for culprit in culprits}


def test_the_planted_node_is_the_only_culprit():
    cases = {(n, kind): outcome(n, [kind], seed) for n in NAMES for seed, kind in enumerate(BUGS)}
    cases = {key: found for key, found in cases.items() if found is not None}
    assert all(sum(key[0] == name for key in cases) >= 10 for name in NAMES)
    missed = [key for key, (planted, named) in cases.items() if planted != named]
    assert len(missed) <= 0.05 * len(cases), missed


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "kinds", [("transposed_weight", "epsilon"), ("activation", "scaled_weight")]
)
def test_two_planted_bugs_are_both_found(name, kinds):
    planted, named = outcome(name, kinds, 0)
    assert planted == named


@pytest.mark.parametrize("name", NAMES)
def test_an_unchanged_model_has_no_culprit_from_either_exporter(name):
    assert outcome(name, [], 0) == (set(), set())
    other, inputs = exported(name, dynamo=True)
    assert gt.testing.assert_same(reference(name), other, inputs).culprits == []


def hooked(module, inputs):
    """What PyTorch's hooks record, under names that say nothing of the modules."""
    found, paths = {}, {}

    def keep(path, _module, _inputs, output):
        paths[f"t{len(found)}"], found[f"t{len(found)}"] = path, output.numpy().copy()

    for path, part in module.named_modules():
        part.register_forward_hook(functools.partial(keep, path))
    with torch.no_grad():
        module(*inputs.values())
    return found, paths


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("cnn", "high.conv1"),
        ("cnn", "depthwise"),
        ("transformer", "blocks.0.value"),
        ("transformer", "blocks.1.out"),
    ],
)
def test_a_wrong_layer_is_found_with_what_hooks_record(name, path):
    module, inputs = networks.network(name)
    right, _ = hooked(module, inputs)
    assert gt.diff(right, reference(name), inputs).match
    module, _ = networks.network(name)
    weight = module.get_submodule(path).weight
    weight.data = weight.data.transpose(-1, -2).contiguous()
    port = networks.export(module, inputs)
    wrong, paths = hooked(module, inputs)
    assert [c.layer for c in gt.diff(right, port, inputs).culprits] == [path]
    for a in (right, reference(name)):
        assert [paths[c.layer] for c in gt.diff(a, wrong, inputs).culprits] == [path]
