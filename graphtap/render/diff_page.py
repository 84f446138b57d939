"""A comparison as a page."""

from __future__ import annotations

import json
from typing import Any

from markupsafe import Markup

from graphtap.analysis.diff import Diff
from graphtap.analysis.diff.layer_errors import LayerErrors
from graphtap.analysis.diff.verdict import format_value
from graphtap.graph.layers.outline import ROOT
from graphtap.render import diff, generated_diff, html
from graphtap.render.chart import chart
from graphtap.render.explorer import Explorer
from graphtap.render.prose import short_paths, without_folders
from graphtap.render.terminal import safe


def page(found: Diff, errors: LayerErrors) -> Markup:
    explorer, (a, b) = Explorer(errors.root, has_shapes=False), short_paths(found.a, found.b)
    local = any(pair.local_error is not None for pair in found.pairs)
    nodes = found.advice.nodes if found.advice and diff.is_worth_pasting(found) else None

    def row_of(*place: Any) -> int | None:
        box = errors.box_of(*place)
        return None if box is None else explorer.index[box]

    steps = list(map(row_of, found.pairs))
    blamed = [row_of(culprit.pair, culprit.node) for culprit in found.culprits]
    colour = "local-error" if local else "total-error" if found.pairs else "kind"
    data = explorer.data(errors.measures(), colour, next(iter(blamed), None), steps, errors.source)
    data["pairs"] = [
        [
            at,
            safe(p.tensor),
            safe(p.reference),
            *map(diff.error_text, (p.total_error, p.local_error)),
        ]
        for at, p in zip(steps, found.pairs, strict=True)
    ]
    data["culprits"] = [
        [at, diff.effect_text(culprit.effect), safe(without_folders(culprit.cause))]
        for at, culprit in zip(blamed, found.culprits, strict=True)
    ]
    return html.render(
        "diff.html",
        title=f"{b} against {a}",
        a=a,
        b=b,
        found=found,
        data=data,
        side=errors.side if errors.source else None,
        row_of=row_of,
        figure=_chart(found, local),
        generated=found.generation and generated_diff.context(found.generation),
        marked=diff.culprit_indices(found),
        local=local,
        error=diff.error_text,
        effect=diff.effect_text,
        value=lambda value: format_value(value, found.metric),
        class_figures=diff.class_figures,
        gain=found.advice and diff.gain(found),
        excluded=nodes and json.dumps(nodes, indent=4, ensure_ascii=False),
    )


def _chart(found: Diff, local: bool) -> Markup | None:
    pairs = found.pairs
    series = {"total error, between the two runs": [pair.total_error for pair in pairs]}
    if local:
        series["local error, which one step adds"] = [pair.local_error or 0.0 for pair in pairs]
    if not any(error for errors in series.values() for error in errors):
        return None
    return chart(
        [pair.tensor if pair.layer in (ROOT, "") else pair.layer for pair in pairs],
        series,
        title="Error against depth",
        across="pairs, by B's layer, in the order of execution",
        up="relative error",
        log=True,
        marked=diff.culprit_indices(found, diff.TOP),
        mark="the first culprits in the list",
        width=1100,
    )
