"""Binds a rewritten symbol and runs it, with errors in plain words."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from graphtap.engines import Runtime
from graphtap.engines.mxnet.rewrite import SymbolRewrite
from graphtap.errors import DeviceError, ModelError, listing
from graphtap.formats.mxnet.library import import_mxnet, plain, unfused
from graphtap.formats.source import Source
from graphtap.graph.facts import Array

# From a tensor's shape: where a patch keeps the tensor, and what it puts elsewhere.
PartialPatch = Callable[[tuple[int, ...]], tuple[Array, Array]]


class Executor:
    """MXNet's executor for a rewritten symbol, on copies of the weights.

    Executors that are given one `copies` share them. It runs in one thread at a time.
    """

    def __init__(
        self, rewrite: SymbolRewrite, source: Source, runtime: Runtime, copies: dict[str, Any]
    ) -> None:
        self._mx, self.rewrite, self._name = import_mxnet(), rewrite, source.name
        self._numpy_shapes = source.native.symbol.numpy_shapes
        self._context = self._device(runtime)
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._bound: Any = None
        # A backward pass overwrites what its forward pass kept.
        self._is_spent = False
        with self._running("cannot load"):
            # MXNet has no empty symbol, which expressions of placeholders alone would leave.
            sym = self._mx.sym
            self.symbol = sym.load_json(rewrite.json) if rewrite.has_heads else sym.zeros(1)
            used = set(self.symbol.list_inputs())
            weights = {n: tensor for n, tensor in source.native.weights.items() if n in used}
            copies.update(
                {n: self._array(t.numpy()) for n, t in weights.items() if n not in copies}
            )
            self._weights = {name: copies[name] for name in weights}
        own = source.native.symbol.variables
        self.inputs = [name for name in own if name in used and name not in self._weights]

    def _device(self, runtime: Runtime) -> Any:
        if runtime.gpu is None:
            return self._mx.cpu()
        try:
            count = self._mx.context.num_gpus()
        except self._mx.MXNetError:
            count = 0
        if runtime.gpu >= count:
            raise DeviceError(
                f"{runtime.device} cannot be used: this MXNet sees {count} GPUs. A GPU needs a "
                "CUDA build, such as mxnet-cu112, or the engine onnxruntime."
            )
        return self._mx.gpu(runtime.gpu)

    @contextlib.contextmanager
    def _running(self, verb: str) -> Iterator[None]:
        try:
            with self._mx.np_shape(self._numpy_shapes):
                yield
        except self._mx.MXNetError as cause:
            self._bound = None
            raise ModelError(f"MXNet {verb} {self._name}: {plain(cause)}") from cause

    def _array(self, array: Array) -> Any:
        return self._mx.nd.array(array, self._context, array.dtype)

    def _infer(self, kind: str, known: Mapping[str, Any]) -> dict[str, Any]:
        """The shape or type of every variable. MXNet's own `infer_shape` prints when it fails."""
        if kind == "type":
            found, _, states = self.symbol.infer_type_partial(**known)
        else:
            found, _, states = self.symbol.infer_shape_partial(**known)
        names = self.symbol.list_arguments() + self.symbol.list_auxiliary_states()
        return dict(zip(names, (found or []) + (states or []), strict=False))

    def _bind(self, given: Mapping[str, Array]) -> None:
        known: dict[str, Any] = {**self._weights, **given}
        shapes = self._infer("shape", {name: x.shape for name, x in known.items()})
        types = self._infer("type", {name: x.dtype for name, x in known.items()})
        added = [name for name in self.symbol.list_inputs() if name not in self._weights]
        if open_ended := [name for name in added if not shapes.get(name) or 0 in shapes[name]]:
            raise ModelError(
                f"MXNet cannot tell the shapes in {self._name} before a run, or they are empty: "
                f"{listing(open_ended, 3)}."
            )

        def zeros(name: str) -> Any:
            return self._mx.nd.zeros(shapes[name], self._context, types.get(name) or np.float32)

        self._bound = None
        arrays = self._weights | {name: zeros(name) for name in added}
        grads = {name: zeros(name) for name in self.rewrite.tap_names.values() if name in arrays}
        with unfused():
            self._bound = self.symbol.bind(
                self._context,
                {name: arrays[name] for name in self.symbol.list_arguments()},
                grads or None,
                dict.fromkeys(grads, "write") if grads else "null",
                {name: arrays[name] for name in self.symbol.list_auxiliary_states()},
            )
        self._arrays, self._grads = arrays, grads
        self._shapes = {name: array.shape for name, array in given.items()}

    def forward(
        self,
        inputs: Mapping[str, Array],
        whole: Mapping[str, Array],
        partial: Mapping[str, PartialPatch],
        computed: Mapping[str, Array],
    ) -> dict[str, Array]:
        """Run the forward pass, and return the exposed tensors.

        Patches go by tensor name. `computed` has the results of patch functions, as far as they are
        known; what depends on the others means nothing.
        """
        if not self.rewrite.has_heads:
            return {}
        rewrite, used = self.rewrite, set(self.symbol.list_inputs())
        given = {**inputs, **{rewrite.patch_names[name]: array for name, array in whole.items()}}
        given = {name: array for name, array in given.items() if name in used}
        with self._running("cannot run"):
            if self._bound is None or self._shapes != {n: x.shape for n, x in given.items()}:
                self._bind(given)
            for name, patch in partial.items():
                if (mask := rewrite.mask_names.get(name)) is not None and mask in used:
                    given[mask], given[rewrite.patch_names[name]] = patch(self._arrays[mask].shape)
            given |= {
                variable: array
                for name, array in computed.items()
                if (variable := rewrite.patch_names.get(name, "")) in used
            }
            for name, array in given.items():
                # A run may have put a kernel in oneDNN's layout, into which only `copyto` writes.
                bound = self._arrays[name]
                self._array(np.array(array, bound.dtype, order="C")).copyto(bound)
            heads = self._bound.forward(is_train=bool(self._grads))
            self._is_spent = False
            shown = heads[len(heads) - len(rewrite.shown) :]
            return {name: head.asnumpy() for name, head in zip(rewrite.shown, shown, strict=True)}

    def backward(self, seeds: Sequence[Array | None]) -> dict[str, Array]:
        """The gradient of each tap variable, by its name. A seed of None stands for zeros."""
        if not self.rewrite.tap_names or not self._grads:
            return {}
        with self._running("cannot differentiate"):
            if self._is_spent:
                self._bound.forward(is_train=True)
            pairs = zip(seeds, self._bound.outputs, strict=False)
            self._bound.backward(
                [y.zeros_like() if x is None else self._array(x) for x, y in pairs]
            )
            self._is_spent = True
            return {name: grad.asnumpy() for name, grad in self._grads.items()}
