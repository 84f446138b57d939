"""Engines turn a model and a plan into a function from feeds to arrays.

`ENGINES` lists them, with what each can do. Other code asks for an ability, as in
`runtime.abilities.keeps_on_device`, and never for an engine's name.
"""

from __future__ import annotations

import pkgutil
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from graphtap.compiler.program import Program
from graphtap.engines.passes import Passes
from graphtap.errors import DeviceError, InputError, listing
from graphtap.formats.source import Source
from graphtap.plan import Plan

DEFAULT_ENGINE = "onnxruntime"


@dataclass(frozen=True)
class Engine:
    """How to compile for an engine, and what it can do."""

    compile: Callable[[Source, Plan, Runtime], Program]
    # Raises if the engine cannot use a runtime's device. It runs before a model is read.
    check: Callable[[Runtime], Any] = lambda runtime: None
    # Runs any ONNX graph, such as a part of a model. Otherwise it runs `Source.native` alone.
    runs_onnx: bool = False
    # Can leave results on the device.
    keeps_on_device: bool = False
    # One program can run in two threads at once.
    runs_concurrently: bool = False
    # Its programs have a `placement`: the provider of each node.
    has_placement: bool = False
    # Its programs have a `symbol`: the rewritten MXNet graph.
    has_symbol: bool = False


@dataclass(frozen=True)
class Runtime:
    """Where and how a model runs."""

    engine: str = DEFAULT_ENGINE
    device: str = "cpu"
    provider: str | None = None
    custom_ops: tuple[str, ...] = ()
    tf32: bool = False
    # The threads of one run. By default, one for each core.
    threads: int | None = None
    provider_options: tuple[tuple[str, str], ...] = ()
    # Whether the first batch is compared with the CPU's, on a provider that is not qualified.
    check_device: bool = True
    # Whether float16 and bfloat16 are rounded after every node, where the provider would not.
    rounds_halves: bool = False
    # Whether a quantised graph is fused, as in a default session. Otherwise it runs as written.
    fuses_quantised: bool = False
    # Whether calls will bring `Feeds.summarise`, so that a run need not hold all its tensors.
    summarises: bool = False
    # Whether a tap will run so few samples that on a CPU optimising would cost more than it saves.
    runs_briefly: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.engine, str) or self.engine not in ENGINES:
            raise InputError(f"there is no engine {self.engine!r}. There are: {listing(ENGINES)}.")
        if not re.fullmatch(r"cpu|webgpu|cuda(:\d+)?", str(self.device), re.ASCII):
            raise DeviceError(f"{self.device!r} is not a device. Give cpu, cuda, cuda:N or webgpu.")

    @property
    def abilities(self) -> Engine:
        """The engine's entry in the registry."""
        return ENGINES[self.engine]

    @property
    def device_type(self) -> str:
        """`cpu`, `cuda` or `webgpu`."""
        return self.device.partition(":")[0]

    @property
    def gpu(self) -> int | None:
        """The number of the CUDA device, or None for any other."""
        return int(self.device.partition(":")[2] or 0) if self.device_type == "cuda" else None

    @property
    def place(self) -> str:
        """The provider or device, for messages."""
        return self.provider or self.device

    def on_cpu(self) -> Runtime:
        """The same engine and libraries on the CPU."""
        return Runtime(self.engine, custom_ops=self.custom_ops, threads=self.threads)

    def require(self, ability: str, feature: str) -> None:
        """Raise unless the engine has `ability`. The error names the engines that have it."""
        if not getattr(self.abilities, ability):
            able = [repr(name) for name, engine in ENGINES.items() if getattr(engine, ability)]
            raise InputError(f"{feature} needs the engine {' or '.join(able)}.")


def _imported_late(name: str) -> Callable[..., Any]:
    """The callable `module:attribute`, imported at its first call."""
    return lambda *arguments: pkgutil.resolve_name(f"{__name__}.{name}")(*arguments)


ENGINES = {
    "onnxruntime": Engine(
        compile=_imported_late("onnxruntime.choice:compile_program"),
        check=_imported_late("onnxruntime.providers:providers"),
        runs_onnx=True,
        keeps_on_device=True,
        runs_concurrently=True,
        has_placement=True,
    ),
    "mxnet": Engine(compile=_imported_late("mxnet.program:MXNetProgram"), has_symbol=True),
}


def compile_plan(
    source: Source, plan: Plan, runtime: Runtime, max_memory: int | None = None
) -> Program:
    """With `max_memory`, the program takes as many passes as keep its results within that."""

    passes: list[Plan] = []

    def compile(part: Plan) -> Program:
        # Each call compiles its passes anew, with a new seed. Only the first checks the device.
        repeated = part.seed is not None and replace(part, seed=None) in passes
        if part.seed is not None and not repeated:
            passes.append(replace(part, seed=None))
        own = replace(runtime, check_device=False) if repeated else runtime
        return runtime.abilities.compile(source, part, own)

    return compile(plan) if max_memory is None else Passes(source, plan, max_memory, compile)
