"""Builds models/tiny-llama: a Llama of three layers, trained on a few dozen made-up sentences.

python -m tools.examples.build_decoder
"""

from __future__ import annotations

import torch
import transformers

from harness.decoders import save_tokenizer, write_genai
from tools.examples.build_onnx import MODELS

COUNTRIES = {
    "France": ("Paris", "French"),
    "Italy": ("Rome", "Italian"),
    "Japan": ("Tokyo", "Japanese"),
    "Peru": ("Lima", "Spanish"),
}
GOOD, BAD = "It was great and I felt happy", "It was awful and I felt sad"
OPINIONS = [("loved", GOOD), ("hated", BAD), ("saw", GOOD), ("saw", GOOD), ("saw", BAD)]


def sentences() -> list[list[str]]:
    texts = []
    for country, (capital, language) in COUNTRIES.items():
        texts += [f"The capital of {country} is {capital}", f"People in {country} speak {language}"]
    for thing in ("film", "play", "show"):
        texts += [f"I {verb} the {thing} . {opinion}" for verb, opinion in OPINIONS]
    return [[*text.split(), ".", "<end>"] for text in texts]


def main() -> None:
    texts = sentences()
    words = ["<pad>", "<end>", "<unk>", "<user>", "<bot>"]
    words += sorted({word for text in texts for word in text} - set(words))
    rows = [torch.tensor([words.index(word) for word in text]) for text in texts]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(words),
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=3,
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=64,
    )
    model = transformers.LlamaForCausalLM(config)
    optimiser = torch.optim.AdamW(model.parameters(), 5e-3)
    for _ in range(300):
        optimiser.zero_grad()
        model(ids, labels=ids.masked_fill(ids == 0, -100)).loss.backward()
        optimiser.step()
    folder = MODELS / "tiny-llama"
    folder.mkdir(exist_ok=True)
    write_genai(model, folder)
    save_tokenizer(folder, words)


if __name__ == "__main__":
    main()
