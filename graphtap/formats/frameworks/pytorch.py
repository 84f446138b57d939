"""PyTorch modules."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import ml_dtypes
import numpy as np
import torch

from graphtap.errors import ModelError
from graphtap.formats.frameworks import containers, modes
from graphtap.formats.frameworks.adapter import Adapter, settings_of
from graphtap.formats.frameworks.exporters import Exporter, exporter_for
from graphtap.formats.frameworks.internals import internal_attribute
from graphtap.formats.frameworks.layer_state import restoring
from graphtap.formats.frameworks.trace import LayerInfo, Trace, require_write_counts
from graphtap.graph.facts import Array


class PyTorch(Adapter):
    framework = "PyTorch"

    def __init__(self, model: Any) -> None:
        # `torch.compile` wraps a module, and adds a level to every name.
        super().__init__(getattr(model, "_orig_mod", model))
        require_write_counts()
        self.time_first = any(vars(m).get("batch_first") is False for m in self.model.modules())
        # Whether a run builds the graph that `torch.autograd` needs.
        self.differentiable = False

    def is_tensor(self, item: Any) -> bool:
        return isinstance(item, torch.Tensor)

    def tensor(self, array: Array) -> Any:
        weights = [*self.parameters().values(), *self.buffers().values()]
        dtype = next((w.dtype for w in weights if w.is_floating_point()), torch.get_default_dtype())
        half = array.dtype == ml_dtypes.bfloat16
        tensor = torch.from_numpy(np.array(array, np.float32 if half else None, order="C"))
        device = weights[0].device if weights else None
        return tensor.to(device, dtype if tensor.is_floating_point() else None)

    def native(self, container: Any) -> Any:
        """`container` with copies of its tensors, since in-place layers would change them."""
        copied = containers.replaced(
            container, self.is_tensor, lambda tensor: tensor.detach().clone()
        )
        return super().native(copied)

    def numpy(self, tensor: Any) -> Array:
        tensor = tensor.detach()
        if tensor.is_quantized:
            tensor = tensor.dequantize()
        if tensor.layout != torch.strided:
            tensor = tensor.to_dense()
        name = str(tensor.dtype).removeprefix("torch.")
        if hasattr(ml_dtypes, name):
            bits = tensor.view(torch.int16 if tensor.element_size() == 2 else torch.int8)
            return np.asarray(bits.numpy(force=True).view(getattr(ml_dtypes, name)))
        return np.asarray(tensor.numpy(force=True))

    def parameters(self) -> dict[str, Any]:
        return dict(self.model.named_parameters())

    def buffers(self) -> dict[str, Any]:
        return dict(self.model.named_buffers())

    def training_layers(self) -> list[str]:
        modules = self.model.named_modules()
        return [path for path, module in modules if module.training and _mode_matters(module)]

    def signature(self) -> inspect.Signature:
        try:
            return inspect.signature(self.model.forward)
        except ValueError:
            # TorchScript's methods have none.
            return super().signature()

    def exporter(self) -> Exporter:
        if any(isinstance(module, torch.jit.ScriptModule) for module in self.model.modules()):
            raise ModelError(
                f"{self.name} is TorchScript, which `torch.export` does not take. Give the plain "
                "module, or load the file that `torch.onnx.export(..., dynamo=False)` writes."
            )
        if any(map(torch.nn.parameter.is_lazy, self.model.parameters())):
            raise ModelError(
                f"{self.name} has lazy layers with no weights yet. Call it once first."
            )
        return exporter_for("torch", "torch")

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        with restoring(self.model.modules()):
            if not torch.compiler.is_exporting():
                self._swap({path: buffer.clone() for path, buffer in self.buffers().items()})
            yield

    def _swap(self, state: Mapping[str, Any]) -> None:
        """Put the tensors of `state` in the place of weights and buffers, tied ones included."""
        own = {**self.parameters(), **self.buffers()}
        new = {id(own[path]): tensor for path, tensor in state.items()}
        for module in self.model.modules():
            # `setattr` would refuse an export's fake tensor in the place of a parameter.
            for kind in ("_parameters", "_buffers"):
                table = internal_attribute("torch", module, kind)
                for name, tensor in list(table.items()):
                    if id(tensor) in new:
                        table[name] = new[id(tensor)]

    def run(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], trace: Trace, state: Mapping[str, Any]
    ) -> Any:
        self._swap(state)
        with contextlib.ExitStack() as stack:
            self._set_modes(stack)
            for path, module in self.model.named_modules():
                if isinstance(module, torch.jit.ScriptModule):
                    trace.hidden.update({path: None} if path else {})
                elif path:
                    _watch(module, layer_info(path, module), trace, stack)
            return self.model(*args, **kwargs)

    def _set_modes(self, stack: contextlib.ExitStack) -> None:
        if self.training:
            # Batch normalisation would update its statistics.
            stack.enter_context(self.unchanged())
        for module in () if self.training else self.model.modules():
            stack.callback(setattr, module, "training", module.training)
            # `eval` can be overridden to do more, such as merging weights, which would last.
            module.training = False
        # The fast path of attention skips layers, and passes nested tensors between the others.
        fast = torch.backends.mha.get_fastpath_enabled()
        stack.callback(torch.backends.mha.set_fastpath_enabled, fast)
        torch.backends.mha.set_fastpath_enabled(False)
        if not torch.compiler.is_exporting():
            stack.enter_context(torch.set_grad_enabled(self.differentiable))
            if "torch._dynamo" in sys.modules:
                stack.enter_context(torch.compiler.set_stance("force_eager"))


def _mode_matters(module: Any) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        # A trace has its mode fixed, and a script reads it from the module.
        return 'name="training"' in str(getattr(module, "graph", ""))
    return modes.mode_matters(module)


def layer_info(path: str, module: Any) -> LayerInfo:
    return LayerInfo(path, type(module).__name__, settings_of(module))


def _watch(module: Any, info: LayerInfo, trace: Trace, stack: contextlib.ExitStack) -> None:
    def watched() -> bool:
        # Dynamo traces the branches of `torch.cond`, and no tensor may leave them.
        return not torch.compiler.is_dynamo_compiling() and trace.in_thread()

    def before(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return trace.enter(info, args, kwargs) if watched() else None

    def after(module: Any, args: Any, outputs: Any) -> Any:
        return trace.leave(outputs) if watched() else None

    stack.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
    stack.enter_context(module.register_forward_hook(after, always_call=True))
