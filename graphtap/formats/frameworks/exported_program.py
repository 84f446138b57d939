"""The adapter for a `torch.export` program, whose nodes note the modules that they came from."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from graphtap.errors import InputError, listing
from graphtap.formats.frameworks.adapter import ModelArguments, lone_dict, synthetic_inputs
from graphtap.formats.frameworks.exporters import BATCH, SEQUENCE, DynamicAxes
from graphtap.formats.frameworks.pytorch import PyTorch
from graphtap.formats.frameworks.trace import LayerInfo, Trace
from graphtap.graph.facts import Array


class ExportedProgramAdapter(PyTorch):
    declares_batch = True

    def __init__(self, program: Any) -> None:
        super().__init__(program.graph_module)
        self._program, self._signature = program, program.graph_signature
        self._nodes = list(program.graph.nodes)
        stacks = (node.meta.get("nn_module_stack") or {} for node in self._nodes)
        roots = (kind for stack in stacks for path, kind in stack.values() if not path)
        self.name = self.type = _class_name(next(roots, "Module"))
        by_name = {node.name: node for node in self._nodes}
        self._specs = [(by_name[spec.arg.name], spec) for spec in self._signature.input_specs]
        self._inputs = {
            node.name: node.meta["val"]
            for node, spec in self._specs
            if spec.target is None and self.is_tensor(node.meta.get("val"))
        }
        stored = {**program.constants, **program.state_dict}
        self._stored = {spec.target: stored[spec.target] for _, spec in self._specs if spec.target}

    def parameters(self) -> dict[str, Any]:
        return {path: self._stored[path] for path in self._signature.parameters}

    def buffers(self) -> dict[str, Any]:
        weights = set(self._signature.parameters)
        return {path: tensor for path, tensor in self._stored.items() if path not in weights}

    def training_layers(self) -> list[str]:
        """A program has its mode fixed, so none is ever changed."""
        return []

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        yield

    def example(self, shapes: Mapping[str, Sequence[int]]) -> Any:
        declared = {
            name: ([_hint(size) for size in x.shape], str(x.dtype).removeprefix("torch."))
            for name, x in self._inputs.items()
        }
        return synthetic_inputs(declared, shapes)

    def arguments(self, inputs: tuple[Any, ...], keywords: Mapping[str, Any]) -> ModelArguments:
        names, named = list(self._inputs), dict(keywords)
        if (by_name := lone_dict(inputs)) is not None:
            inputs, named = (), {**by_name, **named}
        named |= dict(zip(names, inputs, strict=False))
        if named.keys() != set(names) or len(inputs) > len(names):
            raise InputError(f"{self.name} takes {listing(names)}. Give one array for each.")
        tensors = [self.native(named[name]).to(x.dtype) for name, x in self._inputs.items()]
        return ModelArguments(tuple(tensors), {}, names)

    def dynamic_axes(self, arrays: Sequence[Array]) -> DynamicAxes:
        names: dict[str, str] = {}
        dynamic: DynamicAxes = []
        for x in self._inputs.values():
            dynamic.append({})
            for axis, size in enumerate(x.shape):
                if not isinstance(size, int):
                    usual = {0: BATCH, 1: SEQUENCE}.get(axis, f"axis{axis}")
                    label = str(size) if usual in names.values() else usual
                    dynamic[-1][axis] = names.setdefault(str(size), label)
        return dynamic

    def run(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], trace: Trace, state: Mapping[str, Any]
    ) -> Any:
        given = dict(zip(self._inputs, args, strict=True))
        runner = torch.fx.Interpreter(self.model)
        # The program may write to its buffers.
        stored = {**self._stored, **(state or {p: b.clone() for p, b in self.buffers().items()})}
        for node, spec in self._specs:
            own = given.get(node.name, getattr(spec.arg, "value", None))
            runner.env[node] = stored[spec.target] if spec.target else own
        weights = {node for node, spec in self._specs if spec.target}
        work = [node for node in self._nodes if node.op in ("call_function", "get_attr")]
        with torch.set_grad_enabled(self.differentiable or torch.compiler.is_exporting()):
            self._run_nodes(runner, work, 0, weights, trace)
        results = torch.fx.map_arg(self._nodes[-1].args[0], runner.env.__getitem__)
        kinds = [spec.kind.name for spec in self._signature.output_specs]
        flat = [y for y, kind in zip(results, kinds, strict=True) if kind == "USER_OUTPUT"]
        return self._program.call_spec.out_spec.unflatten(flat)

    def _run_nodes(
        self, runner: Any, nodes: Sequence[Any], depth: int, weights: set[Any], trace: Trace
    ) -> None:
        """Run the nodes of one call, with those of each call inside it between marks."""
        for frame, members in itertools.groupby(nodes, lambda node: _frames(node)[depth:][:1]):
            group = list(members)
            if not frame:
                for node in group:
                    runner.env[node] = runner.run_node(node)
                continue
            inside, env = set(group), runner.env
            read = (source for node in group for source in node.all_input_nodes)
            entering = [n for n in dict.fromkeys(read) if n not in inside and n not in weights]
            leaving = [node for node in group if not inside.issuperset(node.users)] or group[-1:]
            outer = [env[node] for node in entering]
            _, path, kind = frame[0]
            marked, _ = trace.enter(LayerInfo(path, kind, _settings(group)), tuple(outer), {})
            env.update(zip(entering, marked, strict=True))
            self._run_nodes(runner, group, depth + 1, weights, trace)
            results = trace.leave(tuple(env[node] for node in leaving))
            env.update([*zip(entering, outer, strict=True), *zip(leaving, results, strict=True)])


def _class_name(kind: Any) -> str:
    return str(getattr(kind, "__name__", kind)).rpartition(".")[2]


def _frames(node: Any) -> list[tuple[str, str, str]]:
    """The calls around a node: a key that tells a module's calls apart, its path, and its class."""
    stack = node.meta.get("nn_module_stack") or {}
    return [
        (key, path, _class_name(kind))
        for key, (path, kind) in stack.items()
        if path and not path.startswith("_empty_nn_module_stack")
    ]


def _settings(nodes: Sequence[Any]) -> dict[str, int | float | str]:
    dropout = len(nodes) == 1 and "dropout" in str(nodes[0].target) and len(nodes[0].args) > 1
    return {"dropout": nodes[0].args[1]} if dropout else {}


def _hint(size: Any) -> int:
    """The size that the program was traced with."""
    return size if isinstance(size, int) else int(size.node.hint or 2)
