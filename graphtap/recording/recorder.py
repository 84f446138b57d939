"""Copies the tensor at each mark of a run. `formats/frameworks/trace.py` defines marks."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from graphtap.formats.frameworks.adapter import Adapter, ModelArguments
from graphtap.formats.frameworks.tensor_names import TensorNames
from graphtap.formats.frameworks.trace import Trace
from graphtap.graph.facts import Array

# The gradient of each tensor, and the part of it that each layer sends back, by layer and tensor.
Gradients: TypeAlias = tuple[dict[str, Array], dict[tuple[str, str], Array]]


class Recorder:
    """Records one forward run. `arrays` holds the value at each mark.

    `origins` maps a mark to the previous mark of the same, unchanged tensor.
    """

    def __init__(self, adapter: Adapter, given: ModelArguments) -> None:
        self.adapter, self.given = adapter, given
        self.trace = Trace(adapter.is_tensor, self.mark, eager=True)
        # Marks of the same, unchanged tensor share an array.
        self.arrays: list[Array] = []
        self.origins: dict[int, int] = {}
        self.output_tensors: dict[str, Any] = {}
        self.notes: list[str] = []
        self.loss: Array | None = None
        # The last mark of each tensor, by its id. The tensor is held so that its id stays its own.
        self._seen: dict[int, tuple[Any, int]] = {}

    def run(self) -> None:
        with self.adapter.translating_errors(self.given):
            self.output_tensors = self.adapter.call(self.given, self.trace)
        self._seen.clear()

    def mark(self, tensor: Any, number: int) -> Any:
        """Keep a copy of the tensor at a mark, and return what the model goes on with."""
        array = self.adapter.numpy(tensor)
        _, earlier = self._seen.get(id(tensor), (None, None))
        is_input = self.trace.marks[number].parent is None and number in self.trace.calls[0].inputs
        if earlier is not None and not is_input and same(self.arrays[earlier], array):
            self.origins[number] = earlier
            self.arrays.append(self.arrays[earlier])
        else:
            # A later layer may write to the tensor.
            self.arrays.append(np.array(array, order="C"))
        marked = self.passed_on(tensor, number)
        if number not in self.origins:
            self._seen[id(tensor)] = tensor, number
        self._seen[id(marked)] = marked, number
        return marked

    def mode_notes(self) -> list[str]:
        return self.adapter.mode_notes(self.given, self.trace)

    def passed_on(self, tensor: Any, number: int) -> Any:
        return tensor

    def differs(self, number: int, naming: TensorNames) -> bool:
        """Whether a mark's gradient differs from its origin's. See `TensorNames`."""
        return False

    def naming(self) -> TensorNames:
        taken = self.adapter.parameters()
        return TensorNames(
            self.trace,
            self.origins,
            self.differs,
            self.given.names,
            list(self.output_tensors),
            taken,
        )

    def gradients(self, naming: TensorNames) -> Gradients:
        return {}, {}


def same(a: Array, b: Array) -> bool:
    """Whether two arrays are equal, with NaN equal to itself."""
    return a.shape == b.shape and (np.array_equal(a, b) or a.tobytes() == b.tobytes())
