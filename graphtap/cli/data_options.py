"""The options of a command that reads a data set."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import click

from graphtap.cli.options import InputOptions, group
from graphtap.errors import InputError

if TYPE_CHECKING:
    from graphtap.datasets.dataset import Dataset
    from graphtap.model import Model


@dataclass
class DataOptions:
    """The options that say where a data set comes from."""

    data: str | None
    batch_size: int | None
    skip_bad: bool
    text_column: Sequence[str] = ()
    sample_rate: int | None = None

    def open(self, model: Model, feeding: InputOptions, labels: str | None = None) -> Dataset:
        """Open the data set. `labels` is a file, a folder of masks, or a column or array of the
        data.
        """
        from graphtap.datasets import dataset
        from graphtap.inputs import input_files, sizes

        if self.data is None:
            raise InputError("this needs a data set. Give one with `--data`.")
        names = list(model.inputs)
        if feeding.texts:
            raise InputError("give `--data` or `--text`, not both.")
        if any(input_files.split_argument(text, names)[0] is None for text in feeding.inputs):
            raise InputError(
                "samples come from `--data` or `--input`, not both. For an input that is the same "
                "for every sample, write `--input NAME=VALUE`."
            )
        chosen, recipe = (
            sizes.chosen_sizes(model.source, feeding.dims),
            partial(feeding.recipe, model),
        )
        constants = input_files.read_inputs(model.source, feeding.inputs, names, recipe, chosen)
        data = dataset.dataset(
            self.data,
            labels=labels,
            batch_size=self.batch_size,
            preprocess=feeding.preparation(model),
            chat=feeding.chat,
            text=self.text_column,
            sample_rate=self.sample_rate,
            constants=constants.inputs,
        )
        origins = [*data.origins, *(path.absolute() for path in constants.files if path.exists())]
        return replace(data, preparation=replace(data.preparation, sizes=chosen), origins=origins)


reading = group(
    "reading",
    DataOptions,
    click.option(
        "--data",
        metavar="SOURCE",
        help="A data set: a folder of images or audio, CSV, JSON Lines, Parquet, Arrow, or arrays.",
    ),
    click.option(
        "--batch-size",
        type=click.IntRange(1),
        metavar="N",
        help="Samples in a batch. By default the model's fixed size, or 32; 8 to compare models.",
    ),
    click.option(
        "--text-column", multiple=True, metavar="NAME", help="A column of texts. Two make pairs."
    ),
    click.option(
        "--sample-rate", type=click.IntRange(1), metavar="HZ", help="The rate that the model takes."
    ),
    click.option("--skip-bad", is_flag=True, help="Record unreadable samples, and go on."),
)
