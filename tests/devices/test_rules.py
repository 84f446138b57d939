"""Gradient rules give the CPU's results on a device. tools/coverage/devices.py runs more."""

import functools

import pytest

from graphtap.engines.onnxruntime.providers import WEBGPU
from graphtap.engines.onnxruntime.qualified import QUALIFIED
from harness import device_cases
from harness.device_cases import (
    ARCHITECTURES,
    DEVICES,
    NO_REFERENCE,
    RIGHT,
    WITH_CPU,
    architecture,
    compare,
)

PARTS = 4


@functools.cache
def verdict(name, device_name):
    return compare(device_cases.rule_cases()[name], DEVICES[device_name])


@pytest.mark.parametrize("part", range(PARTS))
def test_a_case_of_each_rule_matches_the_cpu(device, part):
    found = {name: verdict(name, device.name) for name in list(device_cases.sample(1))[part::PARTS]}
    compared = {name: each for name, each in found.items() if each.outcome != NO_REFERENCE}
    assert len(compared) > 20
    assert {k: each for k, each in compared.items() if each.outcome not in (RIGHT, WITH_CPU)} == {}
    assert sum(each.outcome == RIGHT for each in compared.values()) > len(compared) / 3


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_matches_the_cpu(device, name):
    found = compare(architecture(name), device)
    assert found.outcome in (RIGHT, WITH_CPU), found.detail
    assert found.operators


def test_only_operators_that_the_provider_ran_right_are_qualified(webgpu):
    assert list(QUALIFIED) == [WEBGPU]
    cases = device_cases.sample(3)
    found = [
        verdict(k, "webgpu") for k, case in cases.items() if case.operator in QUALIFIED[WEBGPU]
    ]
    assert {each.outcome for each in found} <= {RIGHT, WITH_CPU, NO_REFERENCE}
    assert QUALIFIED[WEBGPU] - set().union(*(each.operators for each in found)) == set()
