"""Imports ONNX Runtime, and puts its errors in plain words."""

from __future__ import annotations

import os
import re
from typing import Any

import numpy as np
import onnx_ir as ir

from graphtap.errors import DeviceError, listing
from graphtap.graph import facts, topology

INSTALL_CUDA = '`pip install "onnxruntime-gpu[cuda,cudnn]"`'
SWAP = f"`pip uninstall -y onnxruntime onnxruntime-gpu`, then {INSTALL_CUDA}"
# From this version, every form in `_miscomputed` is known to be right.
_MENDED = (1, 32)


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


def version_notes(graph: ir.Graph) -> list[str]:
    """A note on the nodes that an old runtime may compute wrongly, with no error."""
    installed = import_runtime().__version__
    if tuple(map(int, installed.split(".")[:2])) >= _MENDED:
        return []
    opset = graph.opset_imports[""]
    nodes = [
        f"{node.op_type} node {node.name!r}"
        for node in topology.all_nodes(graph)
        if node.domain == "" and _miscomputed(node, opset)
    ]
    note = (
        f"onnxruntime {installed} may give wrong values for {listing(nodes)}. "
        f"Upgrade to {_MENDED[0]}.{_MENDED[1]} or later."
    )
    return [note] if nodes else []


def _miscomputed(node: ir.Node, opset: int) -> bool:
    if node.op_type == "AveragePool" and opset < 19:
        # A last window that passes the padding is divided by the whole kernel's size.
        return all(facts.attribute(node, name) for name in ("ceil_mode", "count_include_pad"))
    if node.op_type in ("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceSumSquare"):
        # Over no axes, these copy their input.
        axes = facts.argument(node, 1, "axes", [])
        return bool(facts.attribute(node, "noop_with_empty_axes")) and not axes
    return False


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
