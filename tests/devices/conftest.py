"""The tests of this folder run on each device that can be used, and skip on the others.

They import no framework, since OpenVINO's build of the runtime has an environment of its own.
`GRAPHTAP_TEST_DEVICES` names the devices for which a skip is a failure, as in "webgpu,openvino".
"""

import functools
import os

import pytest

from graphtap.engines.onnxruntime.devices import availability
from harness.device_cases import DEVICES

MARKS = {"webgpu": pytest.mark.webgpu, "openvino": pytest.mark.openvino, "cuda": pytest.mark.gpu}


@functools.cache
def _found():
    return {each.options.split()[1]: each for each in availability()}


class Device(dict):
    """The options of `gt.load` for a device, with its `name` and its `provider`."""

    def __init__(self, name):
        super().__init__(DEVICES[name])
        self.name, self.provider = name, _found()[name].provider


def usable(name):
    if not _found()[name].usable:
        required = name in os.environ.get("GRAPHTAP_TEST_DEVICES", "").split(",")
        (pytest.fail if required else pytest.skip)(f"{name}: {_found()[name].detail}")
    return Device(name)


@pytest.fixture(params=[pytest.param(name, marks=mark) for name, mark in MARKS.items()])
def device(request):
    return usable(request.param)


@pytest.fixture(params=[pytest.param("webgpu", marks=MARKS["webgpu"])])
def webgpu(request):
    return usable(request.param)
