"""`graphtap extract --generate` and `--state`: the options and the summary of a run in steps."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from graphtap.cli import options
from graphtap.cli.data_run import RunOptions, RunSummary
from graphtap.errors import InputError, listing

if TYPE_CHECKING:
    from graphtap.model import Model
    from graphtap.tap import Tap

_FOR_GENERATING = ("temperature", "top_k", "top_p", "seed", "force")


@dataclass
class SteppingOptions:
    """The options that generate tokens, or step a model with a state through a file."""

    generate: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    seed: int | None
    force: str | None
    state: dict[str, str]

    @property
    def is_on(self) -> bool:
        return self.generate is not None or bool(self.state)

    def check(self, data: str | None, others: dict[str, Any], out: Path | None) -> None:
        """`others` are the options of a data set, of which only a store's apply to steps."""
        if self.generate is None:
            if flags := _flags({name: getattr(self, name) for name in _FOR_GENERATING}):
                raise InputError(f"{flags} is for generating. Add `--generate N`.")
            if self.state and data is None:
                raise InputError(
                    "`--state` needs steps: `--generate N`, or `--data FILE` with a row for each."
                )
        elif data is not None:
            raise InputError("`--generate` takes its prompts from `--text`, and not from `--data`.")
        if not self.is_on:
            return
        unused = {
            n: x or None for n, x in others.items() if n not in ("data", "dtype", "overwrite")
        }
        if flags := _flags(unused):
            raise InputError(f"{flags} is for a data set, and not for steps.")
        if out is not None and out.suffix.lower() in (".npz", ".npy", ".safetensors"):
            raise InputError(
                f"steps are stored in a folder, not in one file. Try `-o {out.stem}/`."
            )

    def run(
        self,
        model: Model,
        tap: Tap,
        feeding: options.InputOptions,
        data: str | None,
        running: RunOptions,
        out: Path | None,
    ) -> RunSummary:
        from graphtap.analysis.statistics import steps, totals
        from graphtap.render import step_table

        prompts, given = feeding.prompts(), feeding.arrays(model, ())
        summed, table = totals.Totals(tap), steps.StepRows(tap)
        common: dict[str, Any] = {
            "inputs": given.inputs,
            "state": self.state,
            "out": out,
            "callbacks": [table] if out else [table, summed],
            "keep_steps": False,
            "dtype": running.dtype,
            "overwrite": running.overwrite,
        }
        facts: dict[str, Any] = {}
        tokenizer = None
        if data is None:
            chosen = {name: getattr(self, name) for name in _FOR_GENERATING}
            made = tap.generate(
                prompts or None,
                self.generate,
                chat=feeding.chat,
                preprocess=feeding.tokenizer,
                **chosen,
                **common,
            )
            notes = made.notes
            facts = {"text": made.text, "tokens": [row.tolist() for row in made.rows]}
            lines, tokenizer = step_table.generated(made), made.tokenizer
        elif prompts:
            raise InputError("give `--data` or `--text`, not both.")
        else:
            notes, lines = tap.stream(_chunks(data, model), **common).notes, []
        facts["steps"] = step_table.records(table.rows, tokenizer)
        facts |= {"store": str(out)} if out else {}
        stored = [f"Stored {table.count:,} steps in {out}."] if out else []
        notes = [*stored, *given.notes, *notes]
        lines += step_table.lines(table.rows, tokenizer)
        return RunSummary(notes, facts, summed.rows(), summed.loss, lines)


def prompts_by_name(model: Model, feeding: options.InputOptions) -> tuple[Any, list[str]]:
    """A decoder's inputs, with the texts in place of its token ids; and notes on them."""
    from graphtap.runs.generation import language_model

    given, texts = feeding.arrays(model, ()), feeding.prompts()
    name = language_model(model.source).data
    if texts and name in given.inputs:
        raise InputError(f"give `--text` or the input {name!r}, not both.")
    return given.inputs | ({name: texts} if texts else {}), given.notes


def _flags(given: dict[str, Any]) -> str:
    return listing(f"--{name.replace('_', '-')}" for name, x in given.items() if x is not None)


def _chunks(path: str, model: Model) -> Any:
    """The arrays of a file, with a row for each step."""
    from graphtap.inputs.input_files import read_arrays

    arrays = read_arrays(Path(path))
    if not arrays:
        raise InputError(
            f"{path} is not a .npy, .npz or .safetensors file with a row for each step."
        )
    is_named = len(arrays) > 1 or next(iter(arrays)) in model.inputs
    return dict(arrays) if is_named else next(iter(arrays.values()))


generate = click.option(
    "--generate", type=click.IntRange(1), metavar="N", help="Generate up to N tokens."
)
stepping = options.group(
    "stepping",
    SteppingOptions,
    generate,
    click.option("--temperature", type=float, metavar="T", help="Sample. By default, greedy."),
    click.option("--top-k", type=int, metavar="N", help="Sample among the N likeliest tokens."),
    click.option("--top-p", type=float, metavar="P", help="Sample within this much probability."),
    click.option("--seed", type=int, metavar="N", help="Sample with this seed (0)."),
    click.option("--force", metavar="TEXT", help="Follow this text, whatever the model prefers."),
    click.option(
        "--state",
        multiple=True,
        callback=options.key_values,
        metavar="OUTPUT=INPUT",
        help="Feed an output to an input at the next step. With --data, each row is a step.",
    ),
)
