"""Finds and registers plug-in providers: the packages `onnxruntime-ep-*`."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from dataclasses import dataclass
from typing import Any

from graphtap.engines.onnxruntime.library import import_runtime, plain_message, too_old
from graphtap.support.forks import ForkSafeLock

_PREFIX = "onnxruntime_ep_"
_REGISTERING = ForkSafeLock()


@dataclass(frozen=True)
class Plugin:
    """An installed plug-in, with the hardware that it offers or the reason that it did not load."""

    # The name of its provider, such as "WebGpuExecutionProvider".
    name: str
    # The runtime's `OrtEpDevice` objects.
    devices: tuple[Any, ...] = ()
    failure: str | None = None


def installed() -> list[Plugin]:
    """Every plug-in. Each is registered with the runtime once, unless the user has done that."""
    with _REGISTERING:
        return [plugin for module in _modules() for plugin in _registered(module)]


@functools.cache
def _modules() -> list[str]:
    return sorted(
        {found.name for found in pkgutil.iter_modules() if found.name.startswith(_PREFIX)}
    )


@functools.cache
def _registered(module_name: str) -> list[Plugin]:
    ort, names = import_runtime(), [module_name.removeprefix(_PREFIX)]

    def offered(name: str) -> tuple[Any, ...]:
        found = (device for device in ort.get_ep_devices() if device.ep_name == name)
        return tuple(device for device in found if "library_path" in device.ep_metadata)

    try:
        module = importlib.import_module(module_name)
        names = module.get_ep_names()
        if not hasattr(ort, "register_execution_provider_library"):
            return [Plugin(name, failure=too_old("a plug-in", "1.23")) for name in names]
        if not any(map(offered, names)):
            ort.register_execution_provider_library(module_name, module.get_library_path())
        return [Plugin(name, offered(name)) for name in names]
    except Exception as cause:
        why = f"the package {module_name} did not load: {plain_message(cause)}"
        return [Plugin(name, failure=why) for name in names]


def hardware_type(device: Any) -> str:
    """`CPU`, `GPU` or `NPU`, for one of a plug-in's devices."""
    return str(device.device.type.name)
