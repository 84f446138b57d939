"""Tiny decoders in each layout, beside the transformers models that they were written from."""

import functools
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import graphtap as gt
from harness import decoders


def without_positions(model, folder):
    decoders.write_optimum(model, folder, ["input_ids", "attention_mask"])


WRITERS = {
    "genai": (decoders.llama, decoders.write_genai),
    "windowed": (decoders.mistral, decoders.write_genai),
    "optimum": (decoders.gpt2, decoders.write_optimum),
    "merged": (decoders.gpt2, decoders.write_merged),
    "dynamo": (decoders.llama, decoders.write_dynamo),
    "uncached": (decoders.gpt2, decoders.write_uncached),
    "positionless": (decoders.gpt2, without_positions),
    "t5": (decoders.t5, decoders.write_merged),
}
LAYOUTS = ("genai", "optimum", "merged", "dynamo", "uncached")


class Exported(NamedTuple):
    reference: torch.nn.Module
    path: Path
    model: gt.Model

    def expected(self, ids, **options):
        """transformers' result for one row of tokens."""
        wanted = {"output_hidden_states": True, "output_attentions": True}
        return self.reference(torch.tensor([list(ids)]), **wanted, **options)

    def greedy(self, ids, count):
        ids = list(ids)
        for _ in range(count):
            ids.append(int(self.expected(ids).logits[0, -1].argmax()))
        return ids[-count:]


def ids_of(text):
    return [decoders.WORDS.index(word) for word in text.split()]


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    @functools.cache
    def export(layout):
        make, write = WRITERS[layout]
        reference, folder = make(), tmp_path_factory.mktemp(layout)
        write(reference, folder)
        decoders.save_tokenizer(folder)
        return Exported(reference, folder / "model.onnx", gt.load(folder / "model.onnx"))

    return export


@pytest.fixture
def genai(exported):
    return exported("genai")
