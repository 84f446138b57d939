"""Engines turn a model and a plan into a function from feeds to arrays."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

from graphtap.errors import DeviceError, InputError, listing
from graphtap.formats.source import Source
from graphtap.graph.facts import Array
from graphtap.plan import Edge, Plan

ENGINES = ("onnxruntime", "mxnet")


@dataclass(frozen=True)
class Runtime:
    """Where and how a model runs."""

    engine: str = "onnxruntime"
    device: str = "cpu"
    provider: str | None = None
    custom_ops: tuple[str, ...] = ()
    tf32: bool = False
    # For one run. By default, one for each core.
    threads: int | None = None
    # The bytes that one pass may return.
    max_memory: int | None = None

    def __post_init__(self) -> None:
        if self.engine not in ENGINES:
            raise InputError(f"there is no engine {self.engine!r}. There are: {listing(ENGINES)}.")
        if not re.fullmatch(r"cpu|cuda(:\d+)?", str(self.device), re.ASCII):
            raise DeviceError(f"{self.device!r} is not a device. Give cpu, cuda or cuda:N.")

    @property
    def gpu(self) -> int | None:
        """The number of the CUDA device, or None for the CPU."""
        return None if self.device == "cpu" else int(self.device.partition(":")[2] or 0)


@dataclass
class Feeds:
    """What one run is given. Arrays have the types of the tensors that they stand for."""

    inputs: dict[str, Any]
    patches: dict[str, Array] = field(default_factory=dict)
    cotangents: dict[str, Array] = field(default_factory=dict)
    labels: Array | None = None
    keep_on_device: bool = False


@dataclass
class Fetched:
    """What one run gives, by the plan's names and in its order. What never ran is left out."""

    outputs: dict[str, Any] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)
    grads: dict[str, Any] = field(default_factory=dict)
    weight_grads: dict[str, Any] = field(default_factory=dict)
    edges: dict[Edge, Any] = field(default_factory=dict)
    # One number for each sample, where the objective is a loss.
    loss: Array | None = None
    notes: list[str] = field(default_factory=list)


class Program(Protocol):
    """A plan, compiled."""

    @property
    def inputs(self) -> Sequence[str]:
        """The model's inputs that the plan needs."""

    @property
    def notes(self) -> Sequence[str]:
        """What users should know in order to read the results."""

    def __call__(self, feeds: Feeds) -> Fetched: ...

    def save(self, path: Path) -> None:
        """Write the rewritten graph."""


def compile_plan(source: Source, plan: Plan, runtime: Runtime) -> Program:
    if runtime.max_memory is not None:
        from graphtap.engines.passes import Passes

        unlimited = replace(runtime, max_memory=None)
        return Passes(
            source, plan, runtime.max_memory, lambda p: compile_plan(source, p, unlimited)
        )
    if runtime.engine == "mxnet":
        from graphtap.engines.mxnet import MXNetProgram

        return MXNetProgram(source, plan, runtime)
    from graphtap.engines.onnxruntime import OnnxProgram

    return OnnxProgram(source, plan, runtime)
