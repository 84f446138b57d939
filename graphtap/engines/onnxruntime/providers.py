"""Chooses the execution providers for a device, or says why it cannot be used."""

from __future__ import annotations

import importlib.metadata
import re
from dataclasses import dataclass
from typing import Any

from graphtap.engines import Runtime
from graphtap.engines.onnxruntime import plugins
from graphtap.engines.onnxruntime.library import SWAP, import_runtime
from graphtap.errors import DeviceError, listing

_SUFFIX = "ExecutionProvider"
CPU, CUDA, TENSORRT, WEBGPU, OPENVINO = (
    name + _SUFFIX for name in ("CPU", "CUDA", "Tensorrt", "WebGpu", "OpenVINO")
)
SOFTWARE_ADAPTER = "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"
# For each plug-in that has an extra: its package, and why it may offer no device.
_KNOWN_PLUGINS = {
    WEBGPU: (
        "onnxruntime-ep-webgpu",
        "it finds no GPU. On Linux it needs the Vulkan loader (libvulkan.so.1) and the GPU's "
        f"driver. A software adapter, such as lavapipe, is used only with {SOFTWARE_ADAPTER}=1.",
    ),
    OPENVINO: (
        "onnxruntime-ep-openvino",
        "its plug-in offers only Intel's CPUs, GPUs and NPUs, and finds none. On another CPU, run "
        "`pip uninstall -y onnxruntime`, then `pip install onnxruntime-openvino`.",
    ),
}
# Where a CPU has bfloat16 units, OpenVINO would use them for a float32 graph.
_FLOAT32 = {"load_config": '{"CPU": {"INFERENCE_PRECISION_HINT": "f32"}}'}
# The providers that compute float32 as float32, unless an option says otherwise.
_FULL_PRECISION = {CPU, CUDA, TENSORRT, WEBGPU, "DmlExecutionProvider", "ROCMExecutionProvider"}


@dataclass(frozen=True)
class Provider:
    """An execution provider, with the options that it starts with."""

    name: str
    options: dict[str, str]
    # For a plug-in, the runtime's `OrtEpDevice`.
    device: Any = None

    @property
    def hardware(self) -> str | None:
        """`CPU`, `GPU` or `NPU` for a plug-in; for another provider, its option `device_type`."""
        if self.device is None:
            return self.options.get("device_type", "CPU" if self.name == OPENVINO else None)
        return plugins.hardware_type(self.device)

    @property
    def is_software(self) -> bool:
        """Whether it is a GPU provider whose GPU is emulated on the CPU."""
        return self.name == WEBGPU and self.hardware == "CPU"

    @property
    def widens_halves(self) -> bool:
        """Whether it computes float16 and bfloat16 in float32, as providers for CPUs do."""
        return self.name == CPU or (self.hardware == "CPU" and not self.is_software)

    @property
    def may_round(self) -> bool:
        """Whether it may compute a float32 graph in a narrower type."""
        asked = " ".join(
            f"{k}={x}" for k, x in self.options.items() if x.lower() not in ("0", "false")
        )
        narrow = re.search(r"tf32|f(p|loat)?16|int8", asked, re.IGNORECASE)
        return bool(narrow) or not (self.name in _FULL_PRECISION or self.hardware == "CPU")


def short_name(provider: str) -> str:
    """A provider's name as `--provider` takes it, such as `openvino`."""
    return provider.lower().removesuffix(_SUFFIX.lower())


def providers(runtime: Runtime) -> list[Provider]:
    """The provider that was asked for, then those for the nodes that it cannot run."""
    available = import_runtime().get_available_providers()
    of_device = {"cpu": CPU, "cuda": CUDA, "webgpu": WEBGPU}[runtime.device_type]
    first = _provider(runtime.provider or of_device, runtime, available)
    if of_device not in (CPU, first.name) and (first.name == CPU or of_device == WEBGPU):
        raise DeviceError(f"the provider {first.name} cannot run on the device {runtime.device}.")
    rest = [CPU]
    if first.device is None and (of_device == CUDA or first.name == TENSORRT):
        rest.insert(0, CUDA)
    return [first, *(_built_in(name, runtime, available) for name in rest if name != first.name)]


def _provider(wanted: str, runtime: Runtime, available: list[str]) -> Provider:
    def among(names: list[str]) -> str | None:
        return next((name for name in names if short_name(name) == short_name(wanted)), None)

    own = dict(runtime.provider_options)
    found = {} if among([CPU]) else {plugin.name: plugin for plugin in plugins.installed()}
    plugin = found.get(among([*found]) or "")
    if plugin is not None and plugin.devices:
        device = _plugin_device(plugin, runtime, own.pop("device_type", None))
        is_intel_cpu = (plugin.name, plugins.hardware_type(device)) == (OPENVINO, "CPU")
        usual = _FLOAT32 if is_intel_cpu and "precision" not in own else {}
        return Provider(plugin.name, _precision(plugin.name, runtime) | usual | own, device)
    if name := among(available) or (None if plugin else among([CUDA])):
        return Provider(name, _built_in(name, runtime, available).options | own)
    if name := plugin.name if plugin else among([*_KNOWN_PLUGINS]):
        package, absent = _KNOWN_PLUGINS.get(name, ("", "its plug-in finds no device."))
        install = f"Run `pip install {package}`, which is graphtap's extra `{short_name(name)}`."
        why = (plugin.failure or absent) if plugin else f"it is not installed. {install}"
        raise DeviceError(f"{name.removesuffix(_SUFFIX)} cannot be used: {why}")
    raise DeviceError(
        f"this ONNX Runtime has no provider {wanted!r}. It has: "
        f"{listing(dict.fromkeys([*available, *found]), 20)}. `graphtap devices` says more."
    )


def _plugin_device(plugin: plugins.Plugin, runtime: Runtime, asked: str | None) -> Any:
    """The device of the type that was asked for; by default, the kind that `device` names."""
    types = [plugins.hardware_type(device) for device in plugin.devices]
    usual = "CPU" if runtime.device_type == "cpu" and plugin.name != WEBGPU else "GPU"
    kind, _, number = (asked or (usual if usual in types else types[0])).upper().partition(".")
    matching = [d for d, own in zip(plugin.devices, types, strict=True) if own == kind]
    place = int(number) if number.isdecimal() else runtime.gpu or 0
    if place >= len(matching):
        raise DeviceError(
            f"{plugin.name} has no device {asked or runtime.device}. It has: {listing(types)}."
        )
    return matching[place]


def _built_in(name: str, runtime: Runtime, available: list[str]) -> Provider:
    if name == CUDA and CUDA not in available:
        why = "the installed onnxruntime is the CPU build"
        if _installed("onnxruntime-gpu"):
            why = "the CPU package onnxruntime has overwritten the files of onnxruntime-gpu"
        raise DeviceError(f"CUDA cannot be used: {why}. Run {SWAP}.")
    number = {"device_id": str(runtime.gpu or 0)} if name in (CUDA, TENSORRT) else {}
    return Provider(name, number | _precision(name, runtime))


def _precision(name: str, runtime: Runtime) -> dict[str, str]:
    return {"use_tf32": str(int(runtime.tf32))} if name == CUDA else {}


def _installed(package: str) -> bool:
    try:
        return bool(importlib.metadata.version(package))
    except importlib.metadata.PackageNotFoundError:
        return False
