"""Imports ONNX Runtime, and puts its errors in plain words."""

from __future__ import annotations

import os
import re
from typing import Any

import numpy as np

from graphtap.errors import DeviceError

INSTALL_CUDA = '`pip install "onnxruntime-gpu[cuda,cudnn]"`'
SWAP = f"`pip uninstall -y onnxruntime onnxruntime-gpu`, then {INSTALL_CUDA}"


def disable_telemetry() -> None:
    """Turn off the runtime's telemetry, unless the user has chosen.

    Besides sending data, it starts a thread for which a forked child waits forever as it exits.
    """
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def import_runtime() -> Any:
    disable_telemetry()
    try:
        import onnxruntime

        onnxruntime.get_available_providers()
    except (ImportError, AttributeError) as cause:
        raise DeviceError(
            f"ONNX Runtime cannot be imported: {cause}. Its CPU and GPU packages share files, so "
            f"removing one breaks the other. Run {SWAP} (or `pip install onnxruntime`)."
        ) from cause
    return onnxruntime


def too_old(feature: str, version: str) -> str:
    """The message for a feature that the installed runtime lacks."""
    installed = import_runtime().__version__
    return f"{feature} needs onnxruntime {version} or later, and this is {installed}."


def borrows_weights() -> bool:
    """Whether the runtime can read weights from our memory. Old builds take a copy instead."""
    options = import_runtime().SessionOptions
    return hasattr(options, "add_external_initializers_from_files_in_memory")


def safe_output(output: Any, fed: Any) -> Any:
    """An output that stays valid. `fed` is the input of the same name, if there is one.

    Old builds return such an input as a view of its memory, which they do not keep alive.
    """
    if isinstance(fed, np.ndarray) and isinstance(output, np.ndarray) and not output.flags.owndata:
        return np.array(fed, order="C")
    return output


def plain_message(error: Exception) -> str:
    """The runtime's message without its codes, source paths and C++ signatures."""
    text = " ".join(str(error).split())
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : ", "", text)
    text = re.sub(r"\S+\.(?:cc|h|cpp):\d+ (?:.*?\) (?:const )?(?:\[with .*?\] )?|\w+ )?", "", text)
    text = re.sub(
        r"Non-zero status code returned while running (\S+) node\. Name:'(.*?)' Status Message:",
        r"in \1 node '\2':",
        text,
    )
    return text if len(text) < 600 else text[:600] + "…"
