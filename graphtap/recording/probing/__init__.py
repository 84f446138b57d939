"""Follows the user's own passes through a PyTorch module.

`hooks.py` reports each call of a module, and `calls.py` keeps those of the latest pass. `values.py`
holds their tensors, and `backward.py` finds their gradients. Neither changes autograd's graph, so
training gives the same bits. `reducing.py` pools tensors, `views.py` lists them as labml does, and
`snapshot.py` copies them into a `Result`. `module_probe.py` is the object that users hold.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from graphtap.errors import ModelError
from graphtap.formats import frameworks
from graphtap.graph.layers.outline import ROOT
from graphtap.graph.layers.selection import Patterns

if TYPE_CHECKING:
    from graphtap.recording.probing.module_probe import ModuleProbe


def probe(
    model: Any,
    name: str = ROOT,
    *,
    add_forward_hooks: bool = True,
    add_backward_hooks: bool = True,
    select: Patterns | None = None,
    reduce: Any = None,
    channel_axis: int | None = None,
) -> ModuleProbe:
    """Attach to a PyTorch module, and keep each layer's tensors from your latest pass through it.

    `name` is the key of the module itself. The two flags turn the forward and the backward views
    on. `select` chooses layers by path, wildcard or `op:Conv2d`. `reduce` pools each tensor and
    gradient at once: by a name such as "mean", by a function of a tensor, or by a dict of those by
    pattern. `channel_axis` is the axis that a named reduction keeps beside the samples.
    """
    if frameworks.kind_of(model) != "torch":
        raise ModelError(
            f"a probe takes a PyTorch module, not {model!r:.60}. Use `gt.callbacks.keras` while "
            "Keras trains, or `gt.record(model, x)` for one run."
        )
    from graphtap.recording.probing.module_probe import ModuleProbe

    return ModuleProbe(
        model, name, add_forward_hooks, add_backward_hooks, select, reduce, channel_axis
    )
