"""Prints the answer of `graphtap extract`: as JSON, whole for a pipe, or fitted to a terminal."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from graphtap.cli import output
from graphtap.support.notes import NoteKind, of_kind

if TYPE_CHECKING:
    from graphtap.analysis.statistics.tensors import Row
    from graphtap.model import Model

# However small the terminal, and however many the notes.
_FEWEST_ROWS = 12


class TensorReport:
    """The rows and notes of a run.

    Caches, constants and shape arithmetic show only if they are `named`, or if that is None.
    """

    def __init__(
        self,
        model: Model,
        every: list[Row],
        loss: float | None,
        notes: list[str],
        named: Sequence[str] | None,
    ) -> None:
        from graphtap.analysis.statistics import tensors

        self._model, self._every, self._notes = model, every, notes
        self._loss = [] if loss is None else [f"Loss: {loss:.6g}, summed over samples."]
        self._named, self._rows, self._cached = named, every, set[str]()
        if named is not None:
            self._cached = tensors.unnamed_caches(model.source, every, named)
            self._rows = tensors.unfolded(
                [row for row in every if row.tensor not in self._cached], {*named, *model.outputs}
            )
        self._warnings = tensors.warnings(every)

    def show_json(self, facts: dict[str, Any]) -> None:
        from graphtap.analysis.statistics import tensors
        from graphtap.render import tensor_table

        fault = tensors.first_fault(self._every)
        output.show_json(
            {
                "model": self._model.source.name,
                **facts,
                "tensors": tensor_table.records(self._rows),
                "folded": len(self._every) - len(self._rows),
                "first_non_finite": fault and fault.tensor,
                "notes": self._notes + self._warnings,
            }
        )

    def show_whole(self) -> None:
        from graphtap.render import tensor_table

        rows = self._rows
        output.show_table(tensor_table.lines(rows))
        count = f"{len(rows)} tensor{'' if len(rows) == 1 else 's'}.{self._more(rows)}"
        output.show_notes(["", count, *tensor_table.value_lines(rows), *self._loss, *self._notes])
        output.show_notes(self._warnings, "yellow")

    def show_overview(self, width: int, keep: Sequence[str] | None, made_up: list[str]) -> None:
        """Lead with the outputs and the alarms, among which are the notes on `made_up` inputs.

        The table is folded to fit two screens, but for the tensors to `keep`. None keeps them all.
        """
        from graphtap.analysis.statistics import tensors
        from graphtap.render import tensor_folding, tensor_table
        from graphtap.render import tensor_overview as overview
        from graphtap.render.words import several

        outline, origins = self._model.source.outline, overview.alarm_origins(self._every)
        usual = {row.tensor for row in self._rows} | origins
        rows = [
            row
            for row in self._every
            if row.tensor in usual or (row.tensor in self._cached and overview.alarms(row))
        ]
        grave = [*of_kind(self._notes, NoteKind.WARNING), *self._warnings]
        results = overview.output_lines(self._rows, self._model.outputs)
        lead = overview.wrapped([*results, *tensor_table.value_lines(rows), *self._loss], width)
        alarms = overview.wrapped([*grave, *made_up], width)
        notes = overview.wrapped([n for n in self._notes if n not in (*grave, *made_up)], width)
        # The top may have scrolled away. A mask's infinity is one warning, and needs no reminder.
        harmless = int(tensors.only_masks_are_infinite(self._every))
        reminder = ["There are warnings above the table."] if len(grave) > harmless else []
        # Besides those: the legend, the header, two blank lines, the command and the next prompt.
        taken = (
            len(lead + alarms + notes + reminder) + len(overview.legend(99, len(rows), width)) + 6
        )
        most = max(2 * output.height() - taken, _FEWEST_ROWS)
        if keep is None or len(rows) <= most:
            folds = tensor_folding.single_rows(rows, outline, self._named or ())
            legend = overview.wrapped([f"{several(len(rows), 'tensor')}.{self._more(rows)}"], width)
        else:
            ends = [n for n in (*self._model.outputs, *self._model.inputs) if n in usual]
            kept = {*keep, *origins, *ends[: most // 4]}
            folds = tensor_folding.folds(rows, outline, kept, most)
            legend = overview.legend(len(folds), len(rows), width)
        table, left_out = overview.table_lines(folds, width)
        if left_out:
            legend += overview.wrapped([f"No room for the columns {', '.join(left_out)}."], width)
        output.show_notes(lead)
        output.show_notes(alarms, "yellow")
        output.show_notes([""] if lead or alarms else [])
        output.show_table(table)
        output.show_notes(["", *legend, *notes])
        if taken + len(folds) > output.height():
            output.show_notes(reminder, "yellow")

    def _more(self, shown: Sequence[Row]) -> str:
        """What `--all` would add."""
        count = len(self._every) - len(shown)
        caches = self._cached - {row.tensor for row in shown}
        kinds = ["caches"] if caches else []
        kinds += ["constants and shape arithmetic"] if count > len(caches) else []
        return f" --all shows {count} more: {', '.join(kinds)}." if count else ""
