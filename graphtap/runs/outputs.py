"""Checks everything that a run writes against everything that it reads, before it starts."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from graphtap.datasets.dataset import Dataset
from graphtap.datasets.sources.folders import is_sample_file
from graphtap.errors import InputError
from graphtap.formats.files import check_distinct, real_path
from graphtap.formats.source import Source
from graphtap.inputs.companion_files import beside
from graphtap.runs.store import manifest, shards, writing

# The files that say how to prepare inputs: those beside a tokenizer, and those beside a model.
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "config.json")
_COMPANIONS = (
    *_SETTINGS,
    *("tokenizer.json", "preprocessor_config.json", "processor_config.json"),
    *("genai_config.json", "generation_config.json", "chat_template.jinja", "chat_template.json"),
)


def check_outputs(
    files: Sequence[Path],
    sources: Iterable[Source],
    data: Dataset | None = None,
    *,
    pictures: Sequence[Path] = (),
    store: Path | None = None,
    inputs: Iterable[Path] = (),
) -> None:
    """Raise if an output is another output or an input, or would join the store or the data set.

    The outputs are `files`, folders of `pictures`, and a `store`. What is read is the models'
    `sources`, the `data`, and further `inputs`.
    """
    read = list(inputs)
    for source in sources:
        read += [*source.files, *filter(None, (beside(source, name) for name in _COMPANIONS))]
    if data is not None:
        read += data.origins
        if isinstance(tokenizer := data.preparation.preprocess, Path):
            read.append(tokenizer)
    read += [path.with_name(n) for path in read if path.suffix == ".json" for n in _SETTINGS]
    for origin in data.origins if data is not None else ():
        for path in (*pictures, *(file for file in files if is_sample_file(file.name))):
            if os.path.isdir(origin) and real_path(path).is_relative_to(real_path(origin)):
                raise InputError(
                    f"pictures in {path} would become part of the data set. Choose a "
                    f"folder outside {origin}."
                )
    check_distinct([*files, *pictures], itertools.chain(read, _sample_files(data)))
    if store is not None:
        if os.path.isfile(store):
            raise InputError(f"cannot write a store to {store}: it is a file.")
        own = dict.fromkeys([store, store / manifest.NAME, *writing.own_files(store)])
        check_distinct([*files, *pictures, *own], read)
        for path, name in itertools.product([*files, *pictures], (shards.FOLDER, writing.WORK)):
            if real_path(path).is_relative_to(real_path(store / name)):
                raise InputError(f"{path} lies among the store's own files. Choose another name.")


def _sample_files(data: Dataset | None) -> Iterator[str]:
    if data is not None and data.preparation.kind == "files":
        yield from data.contents.items
    if data is not None and isinstance(data.label_source.values, list):
        yield from data.label_source.values
