"""What `gt.probe` gives."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import torch

from graphtap.errors import InputError, ModelError, NotFoundError, listing, nearest
from graphtap.formats.frameworks import modes
from graphtap.formats.frameworks.pytorch import PyTorch, layer_info
from graphtap.formats.frameworks.trace import write_count
from graphtap.graph.layers.selection import Index, Patterns
from graphtap.graph.names import Namer
from graphtap.recording.probing import hooks
from graphtap.recording.probing.backward import Ambiguity
from graphtap.recording.probing.calls import LatestPass, ModuleCall
from graphtap.recording.probing.reducing import LayerReductions
from graphtap.recording.probing.snapshot import ReplayRecorder
from graphtap.recording.probing.views import ProbeCollection
from graphtap.results import Result


class ModuleProbe:
    """The tensors of the latest pass through a PyTorch module, by layer.

    A module that is called several times shows its last call, and `calls` gives all of them.
    """

    def __init__(
        self,
        model: Any,
        name: str,
        values: bool,
        gradients: bool,
        select: Patterns | None,
        reduce: Any,
        channel_axis: int | None,
    ) -> None:
        self.model, self._name, self._adapter = model, name, PyTorch(model)
        self._values, self._gradients, self._reduce = values, gradients, reduce
        root = self._root = self._adapter.model
        if isinstance(root, torch.jit.ScriptModule):
            raise ModelError("TorchScript takes no hooks. Give the probe the plain module.")
        self._paths = {module: path for path, module in root.named_modules()}
        # A child may have the root's name. As in labml, the root is the one that is listed.
        self._namesake = Namer(self._paths.values())(f"{name}.{name}")
        keys = {"": name, name: self._namesake}
        layers = {module: keys.get(path, path) for module, path in self._paths.items()}
        self._selected = set(_index(layers).find("*" if select is None else select))
        chosen = {module: key for module, key in layers.items() if key in self._selected}
        self._scripts = [key for m, key in chosen.items() if isinstance(m, torch.jit.ScriptModule)]
        # The root always has hooks, since its calls are the passes.
        self._layers = {root: name} | {m: k for m, k in chosen.items() if k not in self._scripts}
        reductions = LayerReductions(reduce, _index(self._layers), channel_axis)
        self._pass = LatestPass(self._layers, reductions, values, gradients, self._on_pass)
        self._weights = list(root.parameters())
        self._weight_writes: list[int | None] = []
        self._in_training: list[Any] = []
        self._handles = [
            handle
            for module, key in (self._layers.items() if values or gradients else ())
            for handle in hooks.attach(
                module, functools.partial(self._pass.enter, key), self._pass.leave
            )
        ]

    def _on_pass(self) -> None:
        self._weight_writes = self._writes_to_weights()
        self._in_training = [module for module in self._paths if module.training]

    def _writes_to_weights(self) -> list[int | None]:
        # A lazy layer's weight refuses every question but this one.
        built = (w for w in self._weights if not torch.nn.parameter.is_lazy(w))
        return [write_count(weight) for weight in built if not weight.is_inference()]

    def __enter__(self) -> ModuleProbe:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()

    def __repr__(self) -> str:
        state = "Probe" if self._handles else "Detached probe"
        seen = f"{len(self._selected.intersection(self._pass.calls))} of {len(self._selected)}"
        return "\n".join([f"{state} of {self._adapter.name}: {seen} layers have run", *self.notes])

    def remove(self) -> None:
        """Take the hooks off the model. The latest pass can still be read."""
        while self._handles:
            self._handles.pop().remove()

    @property
    def parameters(self) -> ProbeCollection:
        """The weights of the selected layers themselves, each with its `grad`."""
        weights = self._adapter.parameters()
        getters = {path: functools.partial(weights.__getitem__, path) for path in weights}
        return ProbeCollection(getters, self._selected_weights())

    def _selected_weights(self) -> list[str]:
        modules = (module for module, key in self._layers.items() if key in self._selected)
        wanted = {id(weight) for module in modules for weight in module.parameters()}
        return [path for path, weight in self._adapter.parameters().items() if id(weight) in wanted]

    @property
    def forward_input(self) -> ProbeCollection:
        """Each layer's positional arguments, as a tuple."""
        return self._view("forward_input")

    @property
    def forward_output(self) -> ProbeCollection:
        """What each layer returned."""
        return self._view("forward_output")

    @property
    def backward_input(self) -> ProbeCollection:
        """What each layer sent back to its positional arguments, as a tuple."""
        return self._view("backward_input")

    @property
    def backward_output(self) -> ProbeCollection:
        """The gradients of each layer's outputs, as a tuple, or as a dict if it returned one."""
        return self._view("backward_output")

    def _view(self, view: str) -> ProbeCollection:
        getters = {
            key: functools.partial(getattr, calls[-1], view)
            for key, calls in self._pass.calls.items()
            if key in self._selected
            and (self._values if view.startswith("forward") else calls[-1].has_gradients)
        }
        return ProbeCollection(getters, [key for key in getters if key != self._namesake])

    def calls(self, key: str) -> list[ModuleCall]:
        """Every call of a layer in the latest pass. Each has the four views' values as fields."""
        if key not in self._selected:
            raise NotFoundError(f"no selected layer is {key!r}. {nearest(key, self._selected)}")
        return list(self._pass.calls.get(key, ()))

    @property
    def notes(self) -> list[str]:
        """What should be known in order to read the latest pass."""
        notes = []
        if self._scripts:
            notes.append(f"TorchScript takes no hooks, so {listing(self._scripts, 3)} is left out.")
        for kind in Ambiguity:
            layers = [
                k for k, own in self._pass.unsure.items() if own is kind and k in self._selected
            ]
            notes += [f"{kind.value}: {listing(layers, 3)}."] if layers else []
        if self._reduce is not None and not callable(self._reduce) and self._adapter.time_first:
            notes.append("Reductions keep axis 0, and some layers have time there, not samples.")
        return notes

    def snapshot(self) -> Result:
        """A copy of the latest pass in NumPy arrays, with the names that `gt.record` gives."""
        calls = [call for calls in self._pass.calls.values() for call in calls]
        if not calls or not self._values:
            why = "Call the model first." if self._values else "`add_forward_hooks` is off."
            raise InputError(f"the probe holds no values. {why}")
        root = self._pass.calls.get(self._name, [None])[-1]
        infos = {key: layer_info(self._paths[m], m) for m, key in self._layers.items()}
        recorder = ReplayRecorder(self._adapter, root, calls, infos, self._selected_weights())
        recorder.notes = [*self._mode_notes(), *self.notes]
        if self._weight_writes != self._writes_to_weights():
            recorder.notes.append("The weights have changed since this pass, and are the new ones.")
        if self._has_only_earlier_gradients(calls):
            recorder.notes.append(
                "This pass has had no `backward()`, so the weights' gradients are earlier ones."
            )
        recorder.run()
        result = recorder.result()
        if isinstance(self._reduce, str):
            result.context = replace(result.context, reduce=self._reduce)
        return result

    def _has_only_earlier_gradients(self, calls: list[ModuleCall]) -> bool:
        if not self._gradients or any(call.has_gradients for call in calls):
            return False
        return any(weight.grad is not None for weight in self.parameters.get_list())

    def _mode_notes(self) -> list[str]:
        paths = [self._paths[m] or self._name for m in self._in_training if modes.mode_matters(m)]
        return modes.left_on(self._adapter.name, paths)


def _index(layers: dict[Any, str]) -> Index:
    by_class: dict[str, list[str]] = {}
    for module, key in layers.items():
        by_class.setdefault(type(module).__name__, []).append(key)
    return Index(list(layers.values()), operators=by_class, what="layer")
