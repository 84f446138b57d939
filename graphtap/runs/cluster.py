"""Spreads the batches of a run over the workers of dask.distributed."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import os
import subprocess
import sys
import tempfile
import threading
import uuid
from collections.abc import Collection, Generator, Iterable, Iterator
from concurrent.futures import CancelledError
from dataclasses import dataclass, replace
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

import filelock

from graphtap.compiler.options import TapOptions
from graphtap.datasets import prefetch
from graphtap.datasets.preprocessing import PreprocessingSettings, Preprocessor
from graphtap.datasets.samples import Chunk
from graphtap.engines import Runtime
from graphtap.errors import DeviceError, GraphtapError, InputError
from graphtap.plan import Plan
from graphtap.results import Context, Result
from graphtap.runs.batch import SECTIONS, Batch
from graphtap.runs.batch_runner import BatchRunner
from graphtap.runs.portable import PortableSource, portable
from graphtap.runs.runner import Runner
from graphtap.runs.sample_probe import TensorLayouts
from graphtap.runs.store.shards import Writer
from graphtap.runs.worker import FinishedBatch, Worker

# The key, in Dask's configuration, of a device for the workers that the client need not have.
WORKER_DEVICE = "graphtap.worker-device"
_SHARED = "Workers need the model, the data and the store under the same paths as the client."


def _distributed() -> Any:
    try:
        import distributed
    except ImportError as cause:
        raise InputError('a cluster needs Dask: `pip install "graphtap[dask]"`.') from cause
    return distributed


def check(scheduler: Any, workers: Any) -> None:
    if scheduler is not None and workers is not None:
        raise InputError("give a scheduler, or a number of local workers, not both.")
    if workers is not None and (not isinstance(workers, int) or workers < 1):
        raise InputError(f"workers is a whole number from 1 up, not {workers!r}.")
    if scheduler is not None or workers is not None:
        _distributed()


@dataclass
class _WorkerSpec:
    """All that a worker needs to compile the tap and read the data. It holds no graph."""

    source: PortableSource
    options: TapOptions
    plan: Plan
    runtime: Runtime
    preparation: PreprocessingSettings
    skip_bad: bool
    layouts: TensorLayouts
    has_masks: bool
    writer: Writer | None
    needs: Collection[str]
    # Whether the configuration names the workers' device.
    has_own_device: bool

    def worker(self, runtime: Runtime) -> Worker:
        if self.writer is not None and not self.writer.folder.is_dir():
            raise InputError(f"a worker cannot see {self.writer.folder.parents[2]}. {_SHARED}")
        try:
            source = self.source.load()
        except GraphtapError as error:
            raise type(error)(f"on a worker, {error}\n{_SHARED}") from error
        runner = Runner(source, runtime, self.options)
        if runner.plan != self.plan:
            raise InputError(
                f"a worker's {source.name} is not the client's. It must be the same file, read by "
                "the same version of graphtap."
            )
        prepare = Preprocessor(self.preparation, source, runner.inputs, self.skip_bad)
        return Worker(prepare, BatchRunner(runner, self.layouts, self.has_masks), self.writer)


def _worker_spec(
    worker: Worker, needs: Collection[str], threads: int | None, held: contextlib.ExitStack
) -> _WorkerSpec:
    """What to send to the workers. A temporary copy of the model lasts until `held` is closed."""
    import dask.config

    runner, prepare = worker.compute.runner, worker.prepare
    device = dask.config.get(WORKER_DEVICE, None)

    def scratch() -> Path:
        # It lies in the store, if the workers share one.
        shared = None if worker.writer is None else worker.writer.folder
        folder = tempfile.TemporaryDirectory(dir=shared, ignore_cleanup_errors=True)
        return Path(held.enter_context(folder))

    return _WorkerSpec(
        portable(runner.loaded, runner.runtime, scratch),
        runner.options,
        runner.plan,
        replace(runner.runtime, threads=threads, device=device or runner.runtime.device),
        prepare.portable(),
        prepare.skip_bad,
        worker.compute.finder.known,
        worker.compute.has_masks,
        worker.writer,
        needs,
        device is not None,
    )


class _WorkerState:
    """One run's state on one worker. It compiles at the first batch, so errors reach the client."""

    def __init__(self, name: str, spec: _WorkerSpec) -> None:
        self._name, self._spec = name, spec
        self._lock = threading.Lock()
        self._worker: Worker | None = None
        self._notes: list[str] = []
        self.held = contextlib.ExitStack()

    def __call__(self, chunk: Chunk) -> tuple[FinishedBatch, dict[str, Any] | None]:
        with self._lock:
            if self._worker is None:
                self._worker = self._spec.worker(placed(self._spec.runtime, self._name, self.held))
                self._notes = (
                    [] if self._spec.has_own_device else idle_gpu_notes(self._spec.runtime)
                )
        ready = self._worker.read(chunk)
        # A worker's threads decode side by side, and take turns at the model.
        with self._lock:
            done = self._worker.run(*ready)
        sent = None if done.batch is None else _packed(done.batch, self._spec.needs)
        return replace(done, batch=None, notes=[*done.notes, *self._notes]), sent


def placed(runtime: Runtime, run: str, held: contextlib.ExitStack) -> Runtime:
    """For `cuda` with no number, `runtime` on a GPU of its own until `held` is closed."""
    count = _gpu_count() if runtime.device == "cuda" else 0
    return replace(runtime, device=f"cuda:{_claim_slot(run, held) % count}") if count else runtime


def idle_gpu_notes(runtime: Runtime) -> list[str]:
    """A note if this worker runs on its CPU, and could use a GPU."""
    if runtime.place != "cpu":
        return []
    try:
        runtime.abilities.check(replace(runtime, device="cuda"))
    except DeviceError:
        return []
    note = (
        "The workers have GPUs, and run on their CPUs. To use the GPUs, pass `--device cuda`, or "
        "on a client without CUDA set DASK_GRAPHTAP__WORKER_DEVICE=cuda."
    )
    return [note] if _gpu_count() else []


def _gpu_count() -> int:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return len([name for name in visible.split(",") if name.strip() not in ("", "-1")])
    try:
        listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.SubprocessError):
        return 0
    return sum(line.startswith("GPU ") for line in listed.stdout.splitlines())


def _claim_slot(run: str, held: contextlib.ExitStack) -> int:
    """The lowest number that no live worker of this run has on this machine."""
    for slot in itertools.count():
        path = Path(tempfile.gettempdir(), f"{run}-{slot}.lock")
        with contextlib.suppress(filelock.Timeout):
            held.enter_context(filelock.FileLock(path, blocking=False, thread_local=False))
            break
    held.callback(path.unlink, missing_ok=True)
    return slot


def _packed(batch: Batch, needs: Collection[str]) -> dict[str, Any]:
    """A batch as plain data, with only the fields that some callback needs."""
    sent = {name: getattr(batch, name) for name in ("index", "ids", "notes", "first_output")}
    for name in ("inputs", "labels", "predictions", "loss"):
        sent[name] = getattr(batch, name) if name in needs else None
    sent |= {name: dict(getattr(batch, name)) if name in needs else {} for name in SECTIONS}
    sent["sent_back"] = dict(batch.sent_back) if "grads" in needs else {}
    sent["layouts"] = {
        key: layout
        for key, layout in batch.layouts.items()
        if key[0] in needs or key == ("outputs", batch.first_output)
    }
    return sent


def _unpacked(sent: dict[str, Any], context: Context) -> Batch:
    result = Result(*map(sent.pop, SECTIONS), loss=sent.pop("loss"), context=context)
    batch = Batch(result, sent["index"], sent["ids"])
    vars(batch).update(sent)
    return batch


def _plugin(name: str, spec: _WorkerSpec) -> Any:
    """A Dask plugin, which the scheduler hands to every worker, also to one that joins later."""

    class Plugin(_distributed().WorkerPlugin):  # type: ignore[misc]
        def setup(self, worker: Any) -> None:
            self.state = _WorkerState(name, spec)

        def teardown(self, worker: Any) -> None:
            self.state.held.close()

    return Plugin()


def _task(name: str, chunk: Chunk) -> Any:
    return _distributed().get_worker().plugins[name].state(chunk)


@contextlib.contextmanager
def _script_hidden() -> Iterator[None]:
    """Keep new worker processes from running the caller's script again.

    They need nothing from it, since Dask sends its functions by value.
    """
    main = sys.modules["__main__"]
    own, main.__spec__ = getattr(main, "__spec__", None), ModuleSpec("__main__", None)
    try:
        yield
    finally:
        main.__spec__ = own


@contextlib.contextmanager
def _client(scheduler: Any, workers: int | None) -> Iterator[Any]:
    """A Dask client for the run. One that the caller gave is left open."""
    distributed = _distributed()
    if isinstance(scheduler, distributed.Client):
        yield scheduler
        return
    with contextlib.ExitStack() as stack:
        if scheduler is None:
            stack.enter_context(_script_hidden())
            scheduler = stack.enter_context(
                distributed.LocalCluster(
                    n_workers=workers,
                    threads_per_worker=2,
                    host="127.0.0.1",
                    dashboard_address="127.0.0.1:0",
                    scheduler_kwargs={"dashboard": False},
                    # Dask's even share of memory may be less than one model needs.
                    memory_limit=0,
                    silence_logs=logging.CRITICAL,
                    # Ctrl-C reaches every process of a terminal, and the client closes the others.
                    preload=["import signal\nsignal.signal(signal.SIGINT, signal.SIG_IGN)"],
                )
            )
        try:
            client = distributed.Client(scheduler, set_as_default=False)
        except (OSError, ValueError, TypeError) as cause:
            raise InputError(f"cannot reach the Dask scheduler {scheduler!r}: {cause}") from cause
        yield stack.enter_context(client)


def run(
    worker: Worker,
    chunks: Iterable[Chunk],
    needs: Collection[str],
    scheduler: Any,
    workers: int | None,
) -> Generator[FinishedBatch, None, None]:
    """Compute the chunks on a cluster, and yield them in order. Dask redoes the work of a dead
    worker.
    """
    import dask.config
    from distributed import KilledWorker
    from distributed.comm.core import CommClosedError

    chunks = iter(chunks)
    if (first := next(chunks, None)) is None:
        return
    name, context = f"graphtap-{uuid.uuid4().hex}", worker.compute.runner.names.context
    threads = workers and max(prefetch.cores() // workers, 1)
    # A batch of arrays is rightly large.
    quiet = dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 TB"})
    with quiet, contextlib.ExitStack() as held, _client(scheduler, workers) as client:
        client.register_plugin(_plugin(name, _worker_spec(worker, needs, threads, held)), name)

        def submit(chunk: Chunk) -> Any:
            task = functools.partial(_task, name, chunk)
            return client.submit(task, key=f"{name}-{chunk.index}", priority=-chunk.index)

        every = itertools.chain([first], chunks)
        results = prefetch.ahead(every, submit, lambda: 2 * len(client.nthreads()) + 2)
        try:
            for done, sent in results:
                yield replace(done, batch=sent and _unpacked(sent, context))
        except (KilledWorker, CancelledError, CommClosedError) as cause:
            raise GraphtapError(f"the cluster failed: {cause}\nThe same call resumes.") from cause
        finally:
            results.close()
            with contextlib.suppress(OSError):
                client.unregister_worker_plugin(name)
