"""Small versions of the models that tools/coverage/pretrained_gradients.py checks."""

import itertools
from dataclasses import replace

import pytest
import torch
import transformers

from harness.architectures import ARCHITECTURES, EXPORTERS, GOAL, compare

ENCODER = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 24,
}
CONFIGS = {
    "ResNet-50": lambda: transformers.ResNetConfig(
        embedding_size=16, hidden_sizes=[32, 64], depths=[2, 1], image_size=30
    ),
    "ViT": lambda: transformers.ViTConfig(image_size=16, patch_size=8, **ENCODER),
    "MiniLM": lambda: transformers.BertConfig(vocab_size=40, pad_token_id=None, **ENCODER),
    "distilgpt2": lambda: transformers.GPT2Config(
        vocab_size=40, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    ),
    "Whisper": lambda: transformers.WhisperConfig(
        vocab_size=40,
        num_mel_bins=8,
        d_model=16,
        encoder_layers=1,
        encoder_attention_heads=2,
        encoder_ffn_dim=24,
        decoder_layers=0,
        max_source_positions=10,
        pad_token_id=0,
        bos_token_id=0,
        eos_token_id=0,
    ),
}


# Exports are slow, so the architectures take turns at the exporters.
@pytest.mark.parametrize(("name", "exporter"), list(zip(ARCHITECTURES, itertools.cycle(EXPORTERS))))
def test_input_inner_and_weight_gradients_match_pytorch(name, exporter, tmp_path):
    architecture = ARCHITECTURES[name]

    def prepare(net):
        # Exporters merge weights that are equal, as fresh biases and scales are.
        for parameter in net.parameters():
            parameter.data += torch.randn_like(parameter) / 10
        return architecture.prepare(net)

    torch.manual_seed(0)
    network = replace(architecture, prepare=prepare).network(CONFIGS[name]())
    errors, absent = compare(architecture, network, exporter, tmp_path)
    assert max(kind.graphtap for kind in errors.values()) < GOAL, errors
    # An exporter may fold the tables of positions and token types into constants.
    assert all("embed" in name or "wpe" in name for name in absent), absent
