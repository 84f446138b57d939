"""The part of a store's manifest that describes the tap."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from graphtap.datasets import fingerprints
from graphtap.inputs import feeds
from graphtap.runs.runner import Runner
from graphtap.runs.store.manifest import Manifest


def manifest_of(runner: Runner, of_data: Mapping[str, str | None], dtype: str | None) -> Manifest:
    """A manifest with these fingerprints of the data, and without the numbers of its samples."""
    plan = fingerprints.record_fields(runner.plan)
    values, grads = (
        list(dict.fromkeys(name for _, name in pairs))
        for pairs in (runner.names.values, runner.names.grads)
    )
    names = set(values)
    arrays = _arrays(runner.patches), _arrays(runner.cotangents)
    keys = runner.expression_keys
    expressions = [keys, runner.options.placeholders] if keys else []
    return Manifest(
        runner.source.name,
        {
            "model": fingerprints.of_graph(runner.source.model.graph),
            "plan": fingerprints.digest(plan, *arrays, *expressions),
            **of_data,
        },
        batch_size=None,
        dtype=dtype,
        samples=None,
        batches=None,
        reduce=runner.plan.reduce,
        tensors={"values": values, "grads": grads},
        layers={
            path: list(layer.outputs)
            for path, layer in runner.names.layers.items()
            if not names.isdisjoint(layer.outputs)
        },
        aliases=dict(runner.names.context.aliases),
    )


def _arrays(given: Mapping[str, Any]) -> dict[str, Any]:
    return {n: feeds.as_array(getattr(value, "channels", value), n) for n, value in given.items()}
