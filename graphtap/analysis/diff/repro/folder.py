"""Fills the folder of `repro=` with a piece of B, the same piece of A, and a note on both."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from graphtap.analysis.diff import measure
from graphtap.analysis.diff.activations.model_run import ModelRun
from graphtap.analysis.diff.local_errors.replay import Replay
from graphtap.analysis.diff.repro.piece import DATA, MODEL, Piece, write_tensor
from graphtap.analysis.diff.repro.search import Failure, PieceSearch
from graphtap.analysis.diff.result import Diff, Pair
from graphtap.analysis.diff.verdict import format_error
from graphtap.errors import InputError, ModelError, listing
from graphtap.formats.files import writing_to
from graphtap.graph.operators import is_quantised

_REFERENCE, _OBSERVED, _README = "reference", "observed_output_0.pb", "README.txt"
_MAX_STARTS = 3
_ROUNDED_OTHERWISE = 1e-5


def checked(given: Any) -> Path:
    """The folder as a path. It must be new or empty, which is checked before the work is done."""
    if not isinstance(given, str | os.PathLike) or not os.fspath(given):
        raise InputError(f"repro is the path of a folder, not {given!r:.40}.")
    folder = Path(given)
    with writing_to(folder):
        if os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir())):
            raise InputError(f"cannot write a repro to {folder}: give a new or an empty folder.")
        if not folder.parent.is_dir():
            raise InputError(f"cannot write {folder}: the folder {folder.parent} does not exist.")
    return folder


def write(folder: Path, result: Diff, replay: Replay | None, of_b: bool, fused: bool) -> None:
    """Write a repro of a drift, and say in the result what was written, or why nothing was.

    `of_b` says that B is the replay's candidate. For `fused`, that is B as it was before fusion.
    """
    if result.match:
        result.notes.append("No repro was written, since the sides match.")
        return
    try:
        if replay is None:
            raise ModelError("no step can be run alone.")
        with _staged(checked(folder)) as stage:
            summary = _of_b(stage, result, replay, fused) if of_b else _of_a(stage, result, replay)
    except ModelError as error:
        result.notes.append(f"No repro was written: {error}")
    else:
        result.repro = str(folder)
        result.notes.append(f"Wrote a repro to {folder}: {summary}")


@contextlib.contextmanager
def _staged(folder: Path) -> Iterator[Path]:
    """A place to write to, whose content moves into `folder` only if all goes well."""
    is_new = not folder.exists()
    with writing_to(folder):
        folder.mkdir(exist_ok=True)
        try:
            with tempfile.TemporaryDirectory(".partial", ".", folder, True) as name:
                yield Path(name, "repro")
                for entry in list(Path(name, "repro").iterdir()):
                    entry.rename(folder / entry.name)
        finally:
            if is_new and not any(folder.iterdir()):
                folder.rmdir()


def _wrong_pairs(result: Diff, quantised: bool) -> list[tuple[Pair, float]]:
    """Where to start, with the error there: the worst culprits, and then the worst output."""
    found = [(x.pair, x.local_error or x.total_error) for x in result.culprits[:_MAX_STARTS]]
    if quantised and not found:
        # A value that rounds the other way is no culprit, but later quantisers can magnify it.
        rounded = (x for x in result.pairs if (x.local_error or 0) > _ROUNDED_OTHERWISE)
        found = [(pair, pair.local_error or 0) for pair in rounded][:_MAX_STARTS]
    outputs = sorted(result.outputs, key=lambda pair: -pair.total_error)[:1]
    return found + [(pair, pair.total_error) for pair in outputs if pair.total_error]


def _step_of(replay: Replay, pair: Pair, fused: bool) -> str | None:
    """The step of B that ends at a pair. Fusion renames tensors, so then A's name leads there."""
    if not fused:
        return pair.tensor if pair.tensor in replay.steps else None
    group = replay.reference.original(pair.reference)
    partners = {name: step.pair.partner for name, step in replay.steps.items()}
    near = [name for name, x in partners.items() if replay.reference.original(x) == group]
    return max(near, key=lambda name: partners[name] == pair.reference, default=None)


def _of_b(stage: Path, result: Diff, replay: Replay, fused: bool) -> str:
    """Write B's failing piece, with A's values as its inputs and its expected output."""
    quantised = is_quantised(replay.candidate.tapped.graph)
    optimise = fused or not quantised
    search = PieceSearch(replay, stage.with_name("trial"), optimise)
    starts = (
        (_step_of(replay, pair, fused), error) for pair, error in _wrong_pairs(result, quantised)
    )
    failure = next(filter(None, (search.smallest(x, error) for x, error in starts if x)), None)
    if failure is None:
        raise ModelError("no piece of B fails when a plain session runs it alone.")
    piece = search.piece(failure.steps)
    piece.write(stage, replay.expected(failure.steps[0]))
    expected, found = piece.run_written(stage, optimise)
    write_tensor(stage / _OBSERVED, "observed", found)
    summary = f"{_nodes(piece)} of B, whose output alone {_gap(measure.error(expected, found))}."
    lines = [
        f"{MODEL} holds {summary}",
        f"{DATA} has its inputs and the expected output, which are values of the reference, A.",
        f"{_OBSERVED} is what it gave: {_session(piece, optimise)}.",
        *_reference(stage / _REFERENCE, replay, failure),
    ]
    _write_readme(stage, result, lines)
    return summary


def _reference(folder: Path, replay: Replay, failure: Failure) -> Iterator[str]:
    """Write A's part of the same steps, if it has one, and describe it."""
    a, end = replay.reference, replay.pairs[failure.steps[0]].partner
    nodes = {node for name in failure.steps for node in replay.steps[name].reference.nodes}
    if not isinstance(a, ModelRun):
        yield "A is a recording, so it has no piece here."
    elif a.tensors[end].producer() not in nodes:
        yield "A has no nodes here: it passes the input on unchanged."
    else:
        piece = Piece.cut(a, nodes, end, a.values)
        piece.write(folder, a.values[end])
        optimise = not is_quantised(a.tapped.graph)
        gap = _gap(measure.error(*piece.run_written(folder, optimise)))
        yield f"{_REFERENCE}/ holds the same piece of A, {_nodes(piece)}, whose output {gap}."


def _of_a(stage: Path, result: Diff, replay: Replay) -> str:
    """Write A's piece of a wrong step of B, where B cannot be run in parts."""
    wrong = next((x.pair for x in result.culprits if x.pair.reference in replay.steps), None)
    if wrong is None:
        raise ModelError("no single step is wrong, and B cannot be run in parts.")
    piece = PieceSearch(replay, stage, True).piece([wrong.reference])
    piece.write(stage, replay.values[wrong.reference])
    observed, optimise = replay.expected(wrong.reference), not is_quantised(piece.model.graph)
    write_tensor(stage / _OBSERVED, "observed", observed)
    gap = _gap(measure.error(piece.run_written(stage, optimise)[1], observed))
    summary = (
        f"{_nodes(piece)} of A, on B's values. B's output there {gap}, but B cannot be run in "
        "parts, so whether it fails alone is unchecked."
    )
    lines = [
        f"{MODEL} holds {summary}",
        f"{DATA} has the inputs that B had, and the output of A's nodes on them.",
        f"{_OBSERVED} is what B gave.",
    ]
    _write_readme(stage, result, lines)
    return summary


def _nodes(piece: Piece) -> str:
    names = [node.op_type for node in piece.model.graph if node.op_type != "Constant"]
    return f"{len(names):,} node{'s' * (len(names) != 1)} ({listing(names, 6)})"


def _gap(error: float) -> str:
    if error == float("inf"):
        return "differs in shape, or by NaN or infinity"
    return f"differs by {format_error(error)}" if error else "is as expected"


def _session(piece: Piece, optimise: bool) -> str:
    from graphtap.engines.onnxruntime.library import import_runtime
    from graphtap.engines.onnxruntime.providers import providers

    provider = providers(piece.runtime)[0].name
    level = "its default optimisations" if optimise else "ORT_DISABLE_ALL"
    return f"ONNX Runtime {import_runtime().__version__}, {provider}, {level}"


def _write_readme(stage: Path, result: Diff, lines: list[str]) -> None:
    text = "\n".join([f"graphtap diff on the whole models: {result.verdict}", "", *lines, ""])
    (stage / _README).write_text(text, encoding="utf-8", errors="replace")
