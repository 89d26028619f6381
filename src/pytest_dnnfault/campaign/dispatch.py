"""Runs shards here, or on the workers of an executor."""

import os
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait

import cloudpickle

from ..analysis.evidence import Setting
from ..faults import FaultKind
from ..frameworks import framework_of, part
from .shards import Shard, ShardResult, run_shard
from .subject import Subject

_MOST_IN_FLIGHT, _MOST_CARRYING = 256, 4

_lock = threading.Lock()
_at_home: "weakref.WeakValueDictionary[str, Subject]" = weakref.WeakValueDictionary()
_received: dict[str, Subject] = {}
_loading_process = os.getpid()


def run_shards(
    subject: Subject, setting: Setting, kind: FaultKind, shards: Sequence[Shard], executor: Executor | None
) -> Generator[tuple[Shard, ShardResult]]:
    """Yield results as they finish."""
    if executor is not None:
        yield from _run_remotely(subject, cloudpickle.dumps((setting, kind)), shards, executor)
    elif shards:
        with subject.running():
            yield from ((shard, run_shard(subject, setting, kind, shard)) for shard in shards)


def _run_remotely(
    subject: Subject, job: bytes, shards: Sequence[Shard], executor: Executor
) -> Iterator[tuple[Shard, ShardResult]]:
    """A subject can be gigabytes, so it travels only after a worker has answered that it lacks it."""
    _at_home[subject.identity] = subject
    waiting, parcel, misses, window = deque(shards), b"", 0, _MOST_CARRYING
    running: dict[Future[ShardResult | None], tuple[Shard, bool]] = {}
    try:
        while waiting or running:
            while waiting and len(running) < window:
                if misses and sum(carrying for _, carrying in running.values()) >= _MOST_CARRYING:
                    break
                shard, carrying, misses = waiting.popleft(), misses > 0, max(misses - 1, 0)
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "Sending large graph")
                    future = executor.submit(_work, subject.identity, parcel if carrying else b"", job, shard)
                running[future] = shard, carrying
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                shard, _ = running.pop(future)
                if (result := future.result()) is None:
                    parcel, misses = parcel or cloudpickle.dumps(subject), min(misses + 1, _MOST_CARRYING)
                    waiting.appendleft(shard)
                else:
                    window = min(window + 1, _MOST_IN_FLIGHT)
                    yield shard, result
    finally:
        for future in running:
            future.cancel()


def _work(identity: str, parcel: bytes, job: bytes, shard: Shard) -> ShardResult | None:
    with _lock:
        subject = _at_home.get(identity) or _received.get(identity)
        if subject is None and parcel:
            _received.clear()
            subject = _received[identity] = cloudpickle.loads(parcel)
    if subject is None:
        return None
    if os.getpid() != _loading_process:
        part(framework_of(subject.model), "loading").after_fork()
    setting, kind = cloudpickle.loads(job)
    return run_shard(subject, setting, kind, shard)
