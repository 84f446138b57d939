"""Writes the int8 or float16 model that meets an error budget.

Trying each layer in turn would take a run over the data for each. Instead, a few backward passes
from random cotangents on the outputs estimate the *harm* of every rounding at once: the mean square
of its error times the gradient there. The search leaves in float32 what removes the most harm for
the least compute, and measures the result. Each measurement corrects the estimate for the next.

    samples      splits the data into calibration and held-out batches
    preparation  makes the weights initializers, and folds what follows a convolution
    calibration  the range of each tensor, from ONNX Runtime's calibrator
    sensitivity  values and gradients, from random cotangents
    strategy     what a precision offers the search; `int8/` and `float16` are the two
    selection    what to leave wide, for a target of harm
    evaluation   scores and times a model on the held-out batches
    search       the rounds of selecting and measuring
    result       the outcome
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import replace
from numbers import Real
from typing import Any

from graphtap.analysis.diff.scoring import metrics
from graphtap.analysis.diff.scoring.metrics import Metric
from graphtap.analysis.precision.evaluation import Evaluator
from graphtap.analysis.precision.float16 import Float16
from graphtap.analysis.precision.int8.dynamic import DynamicInt8
from graphtap.analysis.precision.int8.static import StaticInt8
from graphtap.analysis.precision.result import Quantization, Quantized
from graphtap.analysis.precision.samples import SampleSplit
from graphtap.analysis.precision.search import BudgetSearch
from graphtap.analysis.precision.strategy import Job
from graphtap.datasets.dataset import dataset
from graphtap.engines import DEFAULT_ENGINE
from graphtap.errors import InputError, ModelError
from graphtap.graph.operators import is_quantised
from graphtap.graph.rewrites.rounding import half_type
from graphtap.model import Model, load

__all__ = ["Quantization", "Quantized", "quantize"]


def quantize(
    model: Any,
    data: Any,
    *,
    to: str = "int8",
    max_error: float = 0.02,
    on: Any = None,
    metric: Metric = metrics.ERROR,
    dynamic: bool = False,
    skip_bad: bool = False,
    progress: Callable[[str, float], None] | None = None,
) -> Quantized:
    """The model in "int8" or "float16", with as little left in float32 as `max_error` allows.

    `data` is a data set, or anything that `dataset` takes. A third of it is held out to measure on,
    with `on` and `metric` as in `diff`, on the model's own device. `dynamic` quantises activations
    at run time. `progress` gets a text and the share that is done.

    The result is a `Model`, and its `quantization` is the record. If no model meets the budget, a
    `BudgetError` says what can be met.
    """
    start = time.perf_counter()
    _check_options(data, to, max_error, metric, dynamic)
    loaded = load(model)
    _check_is_float32(loaded)
    report = progress or (lambda text, share: None)
    report("reading the data", 0.0)
    runtime = replace(loaded.runtime, engine=DEFAULT_ENGINE, check_device=False)
    with SampleSplit(Model(loaded.source, runtime), dataset(data), skip_bad) as samples:
        evaluator = samples.enter_context(Evaluator(samples, on, metric))
        kind = Float16 if to == "float16" else DynamicInt8 if dynamic else StaticInt8
        report("calibrating", 0.1)
        strategy = kind(Job(samples, evaluator))
        small, record = BudgetSearch(strategy, evaluator, max_error, report).run()
    record.seconds = time.perf_counter() - start
    return Quantized(small, replace(loaded.runtime, engine=DEFAULT_ENGINE), record)


def _check_options(data: Any, to: str, max_error: float, metric: Metric, dynamic: bool) -> None:
    metrics.check(metric)
    if to not in ("int8", "float16"):
        raise InputError(f"`to` is int8 or float16, not {to!r:.40}.")
    if dynamic and to != "int8":
        raise InputError("only int8 can be dynamic.")
    if isinstance(max_error, bool) or not (
        isinstance(max_error, Real) and 0 <= max_error < math.inf
    ):
        raise InputError(f"the budget is a number, such as 0.02 for 2%, not {max_error!r:.40}.")
    if data is None:
        raise InputError(
            "quantising needs real samples, to calibrate on and to measure the error. Give about "
            "100 with `--data`."
        )


def _check_is_float32(model: Model) -> None:
    graph = model.source.standard.graph
    if is_quantised(graph) or (narrow := half_type(graph)):
        state = "quantised" if is_quantised(graph) or not narrow else f"in {narrow.name.lower()}"
        raise ModelError(
            f"{model.source.name} is already {state}. Start from its float32 original; `graphtap "
            "diff` compares the two."
        )
