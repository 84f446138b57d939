"""The recipes of the manual against PyTorch, on a small ResNet and a small GPT-2."""

import numpy as np
import pytest
import torch
import transformers

from harness.architectures import ARCHITECTURES, GOAL
from harness.recipes import BLOCKS, RECIPES, Subject

CONFIGS = {
    "ResNet-50": lambda: transformers.ResNetConfig(
        embedding_size=16, hidden_sizes=[32, 64], depths=[2, 2], image_size=30, num_labels=5
    ),
    "distilgpt2": lambda: transformers.GPT2Config(
        vocab_size=40, n_embd=16, n_layer=3, n_head=2, bos_token_id=0, eos_token_id=0
    ),
}


@pytest.fixture(scope="module", params=CONFIGS)
def subject(request, tmp_path_factory):
    architecture, config = ARCHITECTURES[request.param], CONFIGS[request.param]()
    torch.manual_seed(0)
    network = architecture.network(config)
    # Exporters merge weights that are equal, as fresh biases and scales are.
    for parameter in network.parameters():
        parameter.data += torch.randn_like(parameter) / 10
    x, other = architecture.example(config), architecture.example(config)
    return Subject(network, x, other, tmp_path_factory.mktemp("recipes") / "model.onnx")


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_gives_what_pytorch_gives(recipe, subject):
    ours, peer = recipe(subject)
    for found, expected in zip(ours(), map(np.asarray, peer()), strict=True):
        assert found.shape == expected.shape
        assert np.linalg.norm(found - expected) < GOAL * np.linalg.norm(expected)


def test_each_recipe_has_at_most_15_lines():
    lengths = [len(block.splitlines()) for block in BLOCKS[1:]]
    assert len(lengths) == len(RECIPES)
    assert max(lengths) <= 15
