"""What `gt.summary` gives."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

from graphtap.analysis.statistics.accumulator import Stats
from graphtap.analysis.structure.compute import Sizes
from graphtap.analysis.structure.operations import Settings
from graphtap.support.display import Shown


@dataclass(frozen=True)
class TensorSummary:
    """The name, type and shape of a tensor.

    `shape` has None for a size that only a run can tell, and is None if the rank is unknown.
    """

    name: str
    dtype: str | None
    shape: Sizes | None
    # Whether it only carries a decoder's keys or values from one step to the next.
    is_cache: bool = False


@dataclass(frozen=True)
class LayerSummary:
    """The shapes, parameters and cost of one layer. Its figures include its children's.

    Unless they are `exact`, `macs` and `activation_bytes` leave out what depends on the data.
    """

    path: str
    depth: int
    type: str
    settings: Settings
    outputs: tuple[TensorSummary, ...]
    parameter_count: int
    macs: int
    macs_exact: bool
    activation_bytes: int
    activation_bytes_exact: bool
    # The measured time, if it was asked for.
    seconds: float | None = None


@dataclass(frozen=True)
class ParameterSummary:
    """The type, shape and size of one weight. `mean` and `std` read its values."""

    path: str
    name: str
    dtype: str
    shape: tuple[int, ...]
    count: int
    bytes: int
    _read: Callable[[], Stats | None] = field(repr=False, compare=False)

    @functools.cached_property
    def _stats(self) -> Stats | None:
        return self._read()

    @property
    def mean(self) -> float:
        return self._stats.mean if self._stats else math.nan

    @property
    def std(self) -> float:
        return self._stats.std if self._stats else math.nan


@dataclass(frozen=True, repr=False)
class Summary(Shown):
    """What `gt.summary` gives. `sizes` are those of the dynamic dimensions, for every figure.

    `layers` and `parameters` hold what `depth` and `select` chose. The totals are the model's.
    """

    name: str
    sizes: dict[str, int]
    inputs: tuple[TensorSummary, ...]
    outputs: tuple[TensorSummary, ...]
    layers: dict[str, LayerSummary]
    parameters: dict[str, ParameterSummary]
    parameter_count: int
    parameter_bytes: int
    # The part of `parameter_count` that is running means and variances: buffers, to PyTorch.
    statistic_count: int
    macs: int
    macs_exact: bool
    activation_bytes: int
    activation_bytes_exact: bool
    notes: tuple[str, ...]
    # Whether the layers were chosen. If not, printing picks a depth.
    _chosen: bool
    # The measured time of a plain run, if it was asked for.
    seconds: float | None = None
    _rows: tuple[LayerSummary, ...] = ()

    @property
    def rows(self) -> list[LayerSummary]:
        """The layers, and between them a live model's functions, or a tree's weights."""
        return list(self._rows or self.layers.values())

    @property
    def has_graph(self) -> bool:
        """False for a tree of weights, which has no inputs, outputs or cost."""
        return bool(self.outputs)

    @property
    def is_selection(self) -> bool:
        """Whether `depth` or `select` chose the layers."""
        return self._chosen

    def __repr__(self) -> str:
        return str(self)
