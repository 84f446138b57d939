"""The interface of the ONNX exporters, which the `*_exporter.py` files implement."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import onnx_ir as ir

from graphtap.formats.frameworks.error_messages import missing_package
from graphtap.formats.frameworks.trace import MarkFunction

# For each input, the names of its dynamic axes.
DynamicAxes: TypeAlias = list[dict[int, str]]
# The function to export. It takes flat inputs and a `MarkFunction`, and returns every marked
# tensor.
MarkedFunction: TypeAlias = Callable[[Sequence[Any], MarkFunction], list[Any]]
Exporter: TypeAlias = Callable[[MarkedFunction, Sequence[Any], DynamicAxes], "Exported"]
BATCH, SEQUENCE, DOMAIN = "batch", "sequence", "graphtap"


@dataclass
class Exported:
    """An exporter's graph. Its inputs have the `input_names`.

    It uses two operators in `DOMAIN` that copy their input: a `Mark` for each mark, and a `Stop`
    wherever the framework passes no gradient.
    """

    model: ir.Model
    # Whether part of the model has a custom backward rule, which the graph lacks.
    own_backward: bool


def input_names(count: int) -> list[str]:
    return [f"in{index}" for index in range(count)]


def exporter_for(backend: str, extra: str) -> Exporter:
    """The usual ONNX exporter of `torch`, `jax` or `tensorflow`."""
    try:
        module = importlib.import_module(f"{__package__}.{backend}_exporter")
    except ImportError as cause:
        raise missing_package("exporting this model", extra, cause) from cause
    export: Exporter = module.export
    return export
