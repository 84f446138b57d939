"""Engines turn a model and a plan into a function from feeds to arrays."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from graphtap.compiler.program import Program
from graphtap.errors import DeviceError, InputError, listing
from graphtap.formats.source import Source
from graphtap.plan import Plan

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
    from graphtap.engines.onnxruntime.program import OnnxProgram

    return OnnxProgram(source, plan, runtime)
