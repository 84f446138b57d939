"""Generation with every hidden state tapped, beside a plain session's loop and transformers.

    python -m tools.benchmarks.generation MODEL.onnx NAME [--rounds N] [--one-thread]

MODEL.onnx is a decoder with a cache and its tokenizer, and NAME its model on Hugging Face.
With `--one-thread`, the times are CPU time, which other work on the machine disturbs less.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime

import graphtap as gt
from graphtap.model import Model
from tools.benchmarks.measuring import check_same, hardware

PROMPT, NEW_TOKENS = "The capital of France is", 20


def plain_loop(session: onnxruntime.InferenceSession, prompt: list[int], head_size: int) -> list:
    """Greedy tokens from the untouched model, with no more work than a loop needs."""
    inputs, outputs = session.get_inputs(), [output.name for output in session.get_outputs()]
    pasts = [name.replace("present", "past_key_values") for name in outputs[1:]]
    empty = (x for x in inputs if x.name in pasts)
    feeds = {x.name: np.zeros((1, x.shape[1], 0, head_size), np.float32) for x in empty}
    takes_positions = any(x.name == "position_ids" for x in inputs)
    tokens, new = list(prompt), prompt
    for _ in range(NEW_TOKENS):
        feeds |= {"input_ids": np.array([new]), "attention_mask": np.ones((1, len(tokens)), int)}
        if takes_positions:
            feeds["position_ids"] = np.arange(len(tokens) - len(new), len(tokens))[None]
        logits, *caches = session.run(outputs, feeds)
        feeds.update(zip(pasts, caches, strict=True))
        tokens += (new := [int(logits[0, -1].argmax())])
    return tokens[len(prompt) :]


def main(path: Path, name: str, rounds: int, one_thread: bool) -> None:
    import torch
    import transformers

    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    config, given = reference.config, transformers.AutoTokenizer.from_pretrained(name)(PROMPT)
    prompt, head_size = given["input_ids"], config.hidden_size // config.num_attention_heads
    model, options, clock = gt.load(path), onnxruntime.SessionOptions(), time.perf_counter
    if one_thread:
        torch.set_num_threads(1)
        model, clock = Model(model.source, replace(model.runtime, threads=1)), time.process_time
        options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    tap = model.tap("hidden_states")
    runs = {
        "graphtap": lambda: tap.generate(PROMPT, NEW_TOKENS, stop=()),
        "plain": lambda: plain_loop(session, prompt, head_size),
        "transformers": lambda: reference.generate(
            **{key: torch.tensor([row]) for key, row in given.items()},
            max_new_tokens=NEW_TOKENS,
            do_sample=False,
            output_hidden_states=True,
            return_dict_in_generate=True,
        ),
    }
    made, plain, peer = (run() for run in runs.values())
    if made.tokens.tolist() != plain:
        sys.exit("the tokens differ from the plain session's")
    if any(tensor.op == "MatMulNBits" for tensor in model.tensors.values()):
        print("  The weights are quantised, so only the plain session's tokens are compared.")
    elif plain != peer.sequences[0, len(prompt) :].tolist():
        sys.exit("the tokens differ from transformers'")
    else:
        found = [hidden for step in made.steps for hidden in step.values.values()]
        expected = [hidden.numpy() for step in peer.hidden_states for hidden in step]
        check_same("hidden states", found, expected, 1e-4)
    times = {who: [] for who in runs}
    for _ in range(rounds):
        for who, run in runs.items():
            # Idle threads of the one before spin for a while.
            time.sleep(0.2)
            start = clock()
            run()
            times[who].append(clock() - start)
    for who, seconds in times.items():
        ratio = statistics.median(np.divide(seconds, times["plain"]))
        fastest, median = min(seconds) * 1000, statistics.median(seconds) * 1000
        print(f"  {who}: median {median:.0f} ms, fastest {fastest:.0f} ms; {ratio:.2f}× plain")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", type=Path, metavar="MODEL.onnx")
    parser.add_argument("name", metavar="NAME")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--one-thread", action="store_true")
    print(hardware())
    main(**vars(parser.parse_args()))
