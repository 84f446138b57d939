"""Fills a report's contents from a data set, or from inputs that may be synthetic."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from graphtap.analysis.report.contents import ReportContents
from graphtap.datasets.dataset import Dataset
from graphtap.datasets.model_fit import with_model_classes
from graphtap.datasets.reader import BatchReader
from graphtap.errors import GradientError, GraphtapError, InputError
from graphtap.inputs.text import is_tokenizer
from graphtap.model import Model

_SAMPLES = 32


def run_data(
    contents: ReportContents,
    model: Model,
    data: Dataset,
    most: int | None,
    name: str = "the data set",
    skip_bad: bool = False,
) -> list[str]:
    """Run at `most` so many samples, evenly spread, and return the notes on them."""
    if data.count is None:
        raise InputError(
            "a report spreads its samples over a data set, and an iterable has no length. Give "
            "one of its batches as the inputs."
        )
    data = with_model_classes(data, model.source, scored=contents.has_labels)
    reader = BatchReader(data, model.source, list(model.inputs), skip_bad)
    rows = np.linspace(0, len(data) - 1, min(most or _SAMPLES, len(data))).round().astype(int)
    given = reader.prepare.settings.preprocess
    tokenizer = given if is_tokenizer(given) else None
    for batch in reader.batches(rows):
        for part in [batch.take([i]) for i in range(len(batch))] if batch.apart else [batch]:
            wanted = part.labels if contents.has_labels else None
            contents.run(
                part.inputs, wanted, reader.prepare.recipe, samples_first=True, tokenizer=tokenizer
            )
    if not contents.samples:
        raise InputError(f"none of the {len(rows)} samples that were tried could be read.")
    share = f"{contents.samples:,} of the {len(data):,} samples"
    return [f"The figures are over {share} in {name}.", *reader.notes]


def run_if_possible(run: Callable[[], list[str]], is_required: bool) -> list[str]:
    """The notes of `run`. If it fails, and no values were asked for, the page goes without."""
    try:
        return run()
    except GraphtapError as error:
        if is_required or isinstance(error, GradientError):
            raise
        return ["The model was not run, so the page has no values.", *str(error).splitlines()[:1]]
