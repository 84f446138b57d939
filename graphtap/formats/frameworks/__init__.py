"""Live models of PyTorch, Keras, Flax and MLX. A framework is imported only for its own objects.

An `Adapter` (`adapter.py`) runs one model, and reports each call of a layer to a `Trace`
(`trace.py`, which defines the *marks* that identify the tensors entering and leaving layers).
There is one adapter in each of `pytorch.py`, `exported_program.py`, `keras.py`, `flax.py` and
`mlx.py`. `safe_loading.py` opens their files, and `modes.py` tells where training mode matters.
`graphtap.recording` needs no more than this.

To load a model as a graph, `export.py` hands such a run to one of the `exporters.py`, with a node
for each mark. `marked_graph.py` uses those nodes to name the tensors and layers, and removes them.
`tensor_names.py` chooses the names, for exports and recordings alike. `internals.py` guards the
uses of the frameworks' private parts.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from graphtap.errors import InputError, ModelError
from graphtap.formats.source import Source
from graphtap.graph.shapes.inference import Oracle

if TYPE_CHECKING:
    from graphtap.formats.frameworks.adapter import Adapter
    from graphtap.formats.frameworks.export import Opener

_SUFFIXES = (".keras", ".pt2")
# The package and name of each base class. On its PyTorch back end, a Keras layer is a module too.
_BASES = {
    "keras": ("keras.", "Layer"),
    "torch": ("torch.nn.", "Module"),
    "program": ("torch.export.", "ExportedProgram"),
    "nnx": ("flax.nnx.", "Module"),
    "linen": ("flax.linen.", "Module"),
    "mlx": ("mlx.nn.", "Module"),
}


def kind_of(source: Any) -> str | None:
    bases = type(source).__mro__
    for kind, (package, name) in _BASES.items():
        if any(base.__name__ == name and base.__module__.startswith(package) for base in bases):
            return kind
    return None


def recognises(source: Any) -> bool:
    if isinstance(source, str | os.PathLike):
        return Path(source).suffix in _SUFFIXES
    return kind_of(source) is not None


def adapt(source: Any, weights: Any = None) -> Adapter:
    """The adapter of a live model, or of the one in a file."""
    from graphtap.formats.frameworks import safe_loading

    if not recognises(source):
        raise ModelError(
            f"{source!r:.60} is not a model of PyTorch, Keras, Flax or MLX. "
            "For an ONNX or MXNet model, use `gt.extract`."
        )
    if weights is not None and kind_of(source) != "linen":
        raise InputError("this model holds its weights. `weights` is for Flax Linen and MXNet.")
    if isinstance(source, str | os.PathLike):
        adapter = adapt(safe_loading.load(Path(source)))
        adapter.name = str(source)
        return adapter
    match kind_of(source):
        case "keras":
            from graphtap.formats.frameworks.keras import Keras

            return Keras(source)
        case "torch":
            from graphtap.formats.frameworks.pytorch import PyTorch

            return PyTorch(source)
        case "program":
            from graphtap.formats.frameworks.exported_program import ExportedProgramAdapter

            return ExportedProgramAdapter(source)
        case "mlx":
            from graphtap.formats.frameworks.mlx import Mlx

            return Mlx(source)
        case kind:
            from graphtap.formats.frameworks.flax import Linen, Nnx

            return Nnx(source) if kind == "nnx" else Linen(source, weights)


def read(
    source: Any,
    example: Any,
    *,
    weights: Any,
    shapes: Mapping[str, Sequence[int]] | None,
    oracle: Oracle | None,
    opener: Opener,
) -> Source:
    """Export a live model, or the one in a file, to a graph.

    `example` is one argument, a tuple of them, or a dict of keyword arguments.
    """
    from graphtap.formats.frameworks.export import CheckedExport

    adapter = adapt(source, weights)
    # Report a missing exporter before the model runs.
    adapter.exporter()
    arbitrary = example is None and not shapes and adapter.framework == "Keras"
    if example is None:
        example = adapter.example(shapes or {})
    given = adapter.arguments(example if isinstance(example, tuple) else (example,), {})
    result = CheckedExport(adapter, given, oracle, opener).source()
    if arbitrary:
        # Images would be scaled to the size that happened to be traced.
        result.sizes.clear()
    if isinstance(source, str | os.PathLike):
        result.files.append(Path(source))
    return result
