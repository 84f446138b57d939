"""Ranks layers by how well their pooled outputs predict the labels."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from graphtap.analysis.structure.compute import Compute, usual_sizes
from graphtap.analysis.tuning import transfer
from graphtap.analysis.tuning.candidates import feature_candidates
from graphtap.analysis.tuning.results import Candidate
from graphtap.analysis.tuning.task import Task, runnable_parts
from graphtap.errors import InputError
from graphtap.graph import topology
from graphtap.graph.facts import Array
from graphtap.graph.layers.selection import Patterns
from graphtap.graph.subgraph import nodes_added
from graphtap.inputs import feeds
from graphtap.model import Model
from graphtap.runs.metrics import standard_error
from graphtap.support.memory import check_fits

METHODS = ("zlogme", "logme", "hscore", "probe")
# A difference in accuracy or R² that counts as a tie, however small its standard error.
_NEGLIGIBLE = 0.002


def pooled(
    model: Model,
    task: Task,
    tensors: Sequence[str],
    rows: Array,
    reduce: str | None = "mean",
    deadline: float = np.inf,
) -> tuple[Array, dict[str, Array]]:
    """The samples that were read before the deadline, and their features, from one pass."""
    tap = model.tap(list(tensors), reduce=reduce, outputs=False)
    found: dict[str, list[Array]] = {name: [] for name in tensors}
    read: list[int] = []
    for samples in task.read(task.groups(rows)):
        for run in runnable_parts(samples):
            values = tap.runner.run(run.inputs, any_batch=True).values
            for name, parts in found.items():
                parts.append(_checked(name, values[name], run.ids))
        if not read:
            width = sum(parts[0][0].size for parts in found.values())
            check_fits(12 * width * len(rows), "keeping the features", "Give fewer samples.")
        read += samples.rows.tolist()
        task.report(f"features of {len(read):,}/{len(rows):,} samples", len(read) / len(rows))
        if time.monotonic() > deadline:
            break
    if not read:
        raise InputError(f"no sample can be read. {next(iter(task.skipped.values()))}")
    for name, parts in found.items():
        if len({part.shape[1:] for part in parts}) > 1:
            raise InputError(
                f"the width of {name!r} depends on the size of the sample. Name another layer."
            )
    return np.array(read), {name: np.concatenate(parts) for name, parts in found.items()}


def _checked(name: str, value: Array, ids: Sequence[object]) -> Array:
    if np.shape(value)[:1] != (len(ids),) and len(ids) > 1:
        raise InputError(f"{name!r} has no row for each sample. Name the end of a block instead.")
    rows = np.reshape(value, (len(ids), -1))
    if not (finite := np.isfinite(rows).all(1)).all():
        raise InputError(
            f"{name!r} is NaN or infinite for the sample {ids[finite.argmin()]!r}. Check that "
            "sample, and the preprocessing."
        )
    return rows


def rank_features(
    model: Model, task: Task, patterns: Patterns | None, by: str, deadline: float, seed: int
) -> tuple[list[Candidate], int]:
    """The candidates, best first, and the number of samples behind them."""
    if task.dense:
        raise InputError(
            "pooled features predict one label for each sample, and these labels are for pixels "
            "or tokens. `--purpose finetune` takes them."
        )
    tensors = feature_candidates(model.source, patterns)
    # Any first part of this order has every class, should time run out.
    order = task.stratified_order(task.rows, np.random.default_rng(seed))
    order = order if deadline < np.inf else task.rows
    rows, found = pooled(model, task, list(tensors.values()), order, deadline=deadline)
    if len(rows) < len(order) - len(task.skipped):
        task.note(f"The time budget ran out after {len(rows):,} of {len(order):,} samples.")
    kept = _distinct(found, task)
    rows, targets = rows[kept], task.targets(rows[kept])
    if len(rows) < 4 or not targets.std(0).any():
        raise InputError(
            f"{len(rows)} different samples are too few to rank on. Give several of each class."
        )
    position = {name: index for index, name in enumerate(model.source.outline.tensors)}
    forward = sorted(tensors.items(), key=lambda item: position[item[1]])
    shares, items, sample_metrics = _compute_share(model, task, [n for _, n in forward]), [], {}
    for index, (layer, name) in enumerate(forward):
        task.report(f"scoring {layer}", index / len(tensors))
        features = found[name][kept]
        # The probe gives probabilities, and a class of its own is predicted from a half.
        held_out = transfer.probe(features, targets).held_out - (0.5 if task.multi else 0)
        sample_metrics[layer] = sample_metric = task.sample_metrics(held_out, targets)
        score = sample_metric.mean() if by == "probe" else getattr(transfer, by)(features, targets)
        items.append(
            Candidate(
                layer,
                float(score),
                index,
                float(sample_metric.mean()),
                task.standard_error(sample_metric),
                width=features.shape[1],
                compute=shares[name],
            )
        )
    items.sort(key=lambda item: -(item.score or 0))
    # The first need not have the best probe, and a tie with it alone could be far from the best.
    first, best = (
        sample_metrics[items[0].layer],
        max(sample_metrics.values(), key=lambda sample_metric: sample_metric.mean()),
    )
    tied = {
        n
        for n, m in sample_metrics.items()
        if m is first or (is_tied(m, first) and is_tied(m, best, 2))
    }
    return [replace(item, tied=item.layer in tied) for item in items], len(rows)


def is_tied(sample_metrics: Array, best: Array, errors: float = 1) -> bool:
    """Whether a candidate is behind by no more than some standard errors of the difference."""
    if not np.isfinite(sample_metrics).all():
        return False
    behind = best - sample_metrics
    return bool(behind.mean() <= max(errors * standard_error(behind), _NEGLIGIBLE))


def _distinct(found: dict[str, Array], task: Task) -> Array:
    """The rows of the samples that do not repeat an earlier one.

    A repeated sample predicts itself, and gives a wide layer evidence without bound.
    """
    first = next(iter(found.values()))
    keys = [hash(tuple(f[row].tobytes() for f in found.values())) for row in range(len(first))]
    kept = np.sort(np.unique(keys, return_index=True)[1])
    if len(kept) == len(first) or max(f.shape[1] for f in found.values()) < len(kept):
        return np.arange(len(first))
    task.note(f"The {len(first) - len(kept):,} samples that repeat another are left out.")
    return kept


def _compute_share(model: Model, task: Task, names: Sequence[str]) -> dict[str, float | None]:
    """The share of the model's MACs that each tensor needs. They come in forward order."""
    run, source = task.first_run, model.source
    given = feeds.fit_inputs(source, run.inputs, list(run.inputs), any_batch=True).sizes
    compute = Compute(source, usual_sizes(source) | given)
    whole = compute.total().value

    shares, part = dict[str, float | None](), 0.0
    values = [source.outline.values[name][0] for name in names]
    for name, (added, follows) in zip(names, nodes_added(values), strict=True):
        inner = (n for x in added for g in topology.subgraphs(x) for n in topology.all_nodes(g))
        part = part * follows + compute.total(map(topology.name_of, (*added, *inner))).value
        shares[name] = part / whole if whole else None
    return shares
