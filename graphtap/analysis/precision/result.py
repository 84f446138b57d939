"""What `quantize` gives, as plain data."""

from __future__ import annotations

from dataclasses import dataclass, field

from graphtap.analysis.diff.result import Score
from graphtap.engines import Runtime
from graphtap.formats.source import Source
from graphtap.model import Model
from graphtap.support.display import Shown


@dataclass(frozen=True)
class WideNode:
    """A node that stays in float32, with its share of the model's multiply-accumulates.

    With `only_output`, it takes int8 and only its result is not quantised.
    """

    node: str
    layer: str
    op: str
    reason: str
    macs_share: float = 0.0
    only_output: bool = False


@dataclass(frozen=True)
class CurvePoint:
    """The error with some products left wide, and the share of MACs that is still narrow."""

    wide_products: int
    narrow_share: float
    error: float
    # Otherwise it is an estimate, scaled to the measurements.
    measured: bool


@dataclass(repr=False)
class Quantization(Shown):
    """The record of a quantisation.

    `error` is the worst of the `scores`, by `metric`, on the held-out samples. `narrow_share` is
    the share of multiply-accumulates in `precision`. Sizes are bytes of weights, and times are
    seconds for the smallest batch on `device`; each pair has the original's first.
    """

    model: str
    precision: str
    metric: str
    max_error: float
    error: float
    meets_budget: bool
    scores: list[Score]
    narrow_share: float
    narrow_products: int
    products: int
    wide: list[WideNode]
    curve: list[CurvePoint]
    calibration_samples: int
    held_out_samples: int
    device: str
    sizes: tuple[int, int]
    times: tuple[float, float] | None = None
    evaluations: int = 0
    seconds: float = 0.0
    # The answer in a sentence, with any doubt about it.
    verdict: str = ""
    remedies: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        return f"Quantization({self.model!r}: {self.verdict})"


class Quantized(Model):
    """A model in int8 or float16, and the record of how it was chosen."""

    def __init__(self, source: Source, runtime: Runtime, record: Quantization) -> None:
        super().__init__(source, runtime)
        self.quantization = record
