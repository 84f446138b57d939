"""Lists the devices and providers that can be used here, and why the others cannot."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from graphtap.engines import Runtime
from graphtap.engines.onnxruntime import plugins
from graphtap.engines.onnxruntime.library import import_runtime
from graphtap.engines.onnxruntime.providers import CPU, CUDA, OPENVINO, WEBGPU, short_name
from graphtap.engines.onnxruntime.session import Session
from graphtap.errors import GraphtapError

# It sends requests to a service, and runs no operator.
_NOT_A_DEVICE = "AzureExecutionProvider"


@dataclass(frozen=True)
class Availability:
    """One device or provider: the options that choose it, and whether a model ran on it."""

    options: str
    provider: str
    usable: bool
    # The hardware, or the reason that it cannot be used and what to install.
    detail: str


def availability() -> list[Availability]:
    """Try a small convolution on each device, and on each provider that is installed or known."""
    names = [*import_runtime().get_available_providers(), *(p.name for p in plugins.installed())]
    devices = {CPU: "cpu", CUDA: "cuda", WEBGPU: "webgpu"}
    others = [n for n in dict.fromkeys([OPENVINO, *names]) if n not in (*devices, _NOT_A_DEVICE)]
    return [
        *(_tried(f"--device {d}", name, Runtime(device=d)) for name, d in devices.items()),
        *(_tried(f"--provider {short_name(n)}", n, Runtime(provider=n)) for n in others),
    ]


def _tried(options: str, name: str, runtime: Runtime) -> Availability:
    ones = np.ones((1, 1, 2, 2), np.float32)
    try:
        session = Session(_convolution(), runtime, "a test model")
        session.run({"x": ones, "w": ones})
    except GraphtapError as error:
        return Availability(options, name, False, str(error).split(" cannot be used: ", 1)[-1])
    offered = [d for plugin in plugins.installed() if plugin.name == name for d in plugin.devices]
    hardware = ", ".join(f"{d.device.vendor} {plugins.hardware_type(d)}" for d in offered)
    if session.provider.is_software:
        hardware = "a software adapter, on the CPU"
    return Availability(options, name, True, hardware)


def _convolution() -> ir.Model:
    """A model that needs a provider's library of kernels, such as cuDNN."""
    x, w, y = (
        ir.val(name, ir.DataType.FLOAT, [1, 1, n, n])
        for name, n in zip("xwy", (2, 2, 1), strict=True)
    )
    nodes = [ir.node("Conv", [x, w], outputs=[y], name="convolution")]
    return ir.Model(
        ir.Graph([x, w], [y], nodes=nodes, opset_imports={"": 13}, name="test"), ir_version=8
    )
