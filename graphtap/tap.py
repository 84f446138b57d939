"""A model compiled to give chosen tensors."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from graphtap.errors import InputError
from graphtap.formats.files import check_writable
from graphtap.inputs import examples
from graphtap.results import Result
from graphtap.runs.portable import portable
from graphtap.runs.runner import Runner

if TYPE_CHECKING:
    from graphtap.runs.generation import Generation
    from graphtap.runs.stepping import Stream
    from graphtap.runs.store.reading import Run


class Tap:
    """A compiled model. Call it on one batch to get a `Result`. `Model.tap` makes one."""

    def __init__(self, runner: Runner) -> None:
        # For graphtap's own modules; it is no part of the public interface.
        self.runner = runner

    @functools.cached_property
    def runner(self) -> Runner:
        """An unpickled tap compiles at its first use: a process pool hangs on errors before it."""
        source, runtime, options = self._pickled
        return Runner(source.load(), runtime, options)

    def __getstate__(self) -> tuple[Any, ...]:
        runner = self.runner
        return portable(runner.loaded, runner.runtime), runner.runtime, runner.options

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._pickled = state

    def __deepcopy__(self, memo: Any = None) -> Tap:
        """A tap never changes, so a copy shares its compiled program."""
        return Tap(self.runner)

    __copy__ = __deepcopy__

    def __repr__(self) -> str:
        plan = self.runner.plan
        grads = len(plan.grads) + len(plan.weight_grads)
        return f"Tap({self.runner.source.name!r}, {len(plan.values)} values, {grads} gradients)"

    @property
    def inputs(self) -> tuple[str, ...]:
        """The inputs that a call must give. Pruning may have made the model's others needless."""
        return self.runner.inputs

    @property
    def placement(self) -> dict[str, str]:
        """The execution provider of each node, by name: the model's, and the tap's own."""
        self.runner.runtime.require("has_placement", "a tap's placement")
        program: Any = self.runner.program
        return dict(program.placement)

    @property
    def symbol(self) -> Any:
        """The rewritten MXNet Symbol, on the `mxnet` engine."""
        self.runner.runtime.require("has_symbol", "a tap's symbol")
        program = self.runner.program
        if not hasattr(program, "symbol"):
            raise InputError("a tap with max_memory runs several symbols, so it has no single one.")
        return program.symbol

    def __call__(
        self,
        inputs: Any = None,
        *,
        labels: Any = None,
        grad: Mapping[str, Any] | None = None,
        patch: Mapping[str, Any] | None = None,
        keep_on_device: bool = False,
        chat: bool = False,
        preprocess: Any = None,
    ) -> Result:
        """Run one batch: an array, a dict by input name, or texts, files or images.

        A decoder's caches, masks and positions are filled in. `chat` applies the model's chat
        template to texts. `preprocess` is a tokenizer, or `imagenet`, `unit` or `raw` for images.
        `grad` and `patch` bring new values for the tap's cotangents and patches, for this call.
        With `keep_on_device`, tensors stay where they were computed, to be taken through DLPack.
        """
        runner, notes = self.runner, []
        if chat or preprocess is not None or examples.needs_preparing(runner.loaded, inputs):
            prepared = examples.example(runner.loaded, inputs, preprocess, chat, runner.inputs)
            inputs, notes = prepared.inputs, prepared.notes
        result = runner.run(inputs, labels, grad=grad, patch=patch, keep_on_device=keep_on_device)
        result.notes += notes
        return result

    def generate(
        self,
        prompt: Any = None,
        max_new_tokens: int | None = None,
        *,
        chat: bool = False,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        force: Any = None,
        stop: Any = None,
        inputs: Mapping[str, Any] | None = None,
        state: Mapping[str, str] | None = None,
        preprocess: Any = None,
        out: str | os.PathLike[str] | None = None,
        callbacks: Any = (),
        keep_steps: bool | None = None,
        dtype: Any = None,
        overwrite: bool = False,
    ) -> Generation:
        """Continue a text, texts or token ids, with a `Result` for each step.

        The likeliest token is taken, unless `temperature`, `top_k`, `top_p` or `seed` asks for
        samples, or `force` gives the text or ids to follow. It ends at an end token, which `stop`
        replaces, or after `max_new_tokens`: 20, or those that are forced. `inputs` are the other
        inputs, such as an encoder's output and placeholders. `state` pairs further outputs with the
        inputs that they feed. `out`, `callbacks`, `dtype` and `overwrite` are as for `run`, with a
        batch for each step. `keep_steps` is on unless there is a store.
        """
        from graphtap.runs import generation, step_outputs, token_choice

        sampling = token_choice.Sampling(temperature, top_k, top_p, seed)
        options = generation.GenerationOptions(
            max_new_tokens, chat, sampling, force, stop, inputs, state, preprocess
        )
        to = step_outputs.StepOptions(out, callbacks, keep_steps, dtype, overwrite)
        return generation.generate(self.runner, prompt, options, to)

    def stream(
        self,
        chunks: Any,
        *,
        state: Mapping[str, str] | None = None,
        inputs: Mapping[str, Any] | None = None,
        out: str | os.PathLike[str] | None = None,
        callbacks: Any = (),
        keep_steps: bool | None = None,
        dtype: Any = None,
        overwrite: bool = False,
    ) -> Stream:
        """Run a step for each of `chunks`, with each output in `state` fed to its input.

        `inputs` has what all steps share, and any first state that is not zeros. The other
        arguments are those of `generate`.
        """
        from graphtap.runs import step_outputs, stepping

        to = step_outputs.StepOptions(out, callbacks, keep_steps, dtype, overwrite)
        return stepping.stream(self.runner, chunks, state, inputs, to)

    def run(
        self,
        data: Any,
        *,
        out: str | os.PathLike[str] | None = None,
        callbacks: Any = (),
        scheduler: Any = None,
        workers: int | None = None,
        shard: str | tuple[int, int] | None = None,
        dtype: Any = None,
        skip_bad: bool = False,
        overwrite: bool = False,
        placeholders: Mapping[str, Any] | None = None,
    ) -> Run | None:
        """Run a whole data set: a `gt.dataset`, or anything that it takes.

        `out` is the folder of a store, which is returned, and which the same call resumes. `dtype`
        narrows what it keeps. Each of the `callbacks` sees every batch. `scheduler` is a Dask
        client or address, `workers` the size of a local cluster, and `shard` one job, as in "3/16".
        `placeholders` has the array of each placeholder that is the same for all batches.
        """
        from graphtap.runs import loop

        options = loop.Options(
            out, callbacks, scheduler, workers, shard, dtype, skip_bad, overwrite
        )
        runner = self.runner.with_placeholders(placeholders) if placeholders else self.runner
        return loop.run(runner, data, options)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the rewritten graph, as plain ONNX."""
        check_writable(Path(path), self.runner.source.files)
        self.runner.save(Path(path))
