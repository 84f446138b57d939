"""Every tensor inside a model, and its gradient, from one run."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from graphtap.support.import_hooks import around_import
from graphtap.support.late_sympy import with_late_sympy
from graphtap.support.mxnet_import import as_mxnet_expects

if TYPE_CHECKING:
    from graphtap import callbacks as callbacks
    from graphtap import testing as testing
    from graphtap.analysis.diff import diff as diff
    from graphtap.analysis.evaluation import evaluate as evaluate
    from graphtap.analysis.precision import quantize as quantize
    from graphtap.analysis.saliency import explain as explain
    from graphtap.analysis.structure.summary import summary as summary
    from graphtap.analysis.tuning import finetune as finetune
    from graphtap.analysis.tuning import rank as rank
    from graphtap.autodiff import rule as rule
    from graphtap.compiler.expressions.expression import grad as grad
    from graphtap.compiler.expressions.expression import jacobian as jacobian
    from graphtap.compiler.expressions.expression import placeholder as placeholder
    from graphtap.datasets.dataset import Dataset as Dataset
    from graphtap.datasets.dataset import dataset as dataset
    from graphtap.errors import BudgetError as BudgetError
    from graphtap.errors import DeviceError as DeviceError
    from graphtap.errors import GradientError as GradientError
    from graphtap.errors import GraphtapError as GraphtapError
    from graphtap.errors import InputError as InputError
    from graphtap.errors import ModelError as ModelError
    from graphtap.errors import NotFoundError as NotFoundError
    from graphtap.model import Model as Model
    from graphtap.model import extract as extract
    from graphtap.model import load as load
    from graphtap.plan import CrossEntropy as CrossEntropy
    from graphtap.plan import MeanSquaredError as MeanSquaredError
    from graphtap.plan import TopClass as TopClass
    from graphtap.plan import ZeroChannels as ZeroChannels
    from graphtap.recording import record as record
    from graphtap.recording.probing import probe as probe
    from graphtap.render.documents import draw as draw
    from graphtap.render.documents import report as report
    from graphtap.results import Result as Result
    from graphtap.runs.batch import Batch as Batch
    from graphtap.runs.batch import Stop as Stop
    from graphtap.runs.opening import open as open
    from graphtap.runs.store.reading import Run as Run
    from graphtap.tap import Tap as Tap

__version__ = "0.1.0"

around_import("mxnet", as_mxnet_expects)
around_import("onnx_ir", with_late_sympy)

# Each name is imported on first use, since importing onnx alone takes longer than all of `--help`.
_EXPORTS = {
    "analysis.diff": "diff",
    "analysis.evaluation": "evaluate",
    "analysis.precision": "quantize",
    "analysis.saliency": "explain",
    "analysis.structure.summary": "summary",
    "analysis.tuning": "finetune rank",
    "autodiff": "rule",
    "runs.batch": "Batch Stop",
    "compiler.expressions.expression": "grad jacobian placeholder",
    "datasets.dataset": "Dataset dataset",
    "runs.store.reading": "Run",
    "errors": (
        "BudgetError DeviceError GradientError GraphtapError InputError ModelError NotFoundError"
    ),
    "model": "Model extract load",
    "runs.opening": "open",
    "plan": "CrossEntropy MeanSquaredError TopClass ZeroChannels",
    "recording": "record",
    "recording.probing": "probe",
    "render.documents": "draw report",
    "results": "Result",
    "tap": "Tap",
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names.split()}
_MODULES = ("callbacks", "testing")
__all__ = sorted([*_HOMES, *_MODULES])


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"graphtap.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'graphtap' has no attribute {name!r}")
    return getattr(importlib.import_module(f"graphtap.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
