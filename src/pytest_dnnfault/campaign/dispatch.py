"""Runs shards here, or on the workers of an executor."""

import os
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from dataclasses import dataclass, replace

import cloudpickle

from ..analysis.evidence import Setting
from ..engine.runner import Refuted
from ..faults import FaultKind
from ..frameworks import framework_of, part
from .identity import Identity
from .shards import Shard, ShardResult, run_shard
from .subject import Subject

_MOST_IN_FLIGHT, _MOST_CARRYING = 256, 4

_lock = threading.Lock()
_at_home: "weakref.WeakValueDictionary[str, Subject]" = weakref.WeakValueDictionary()
_received: dict[str, Subject] = {}
_loading_process = os.getpid()


@dataclass(frozen=True)
class Job:
    """The trials to run, and the subject that they are meant for."""

    identity: Identity
    setting: Setting
    kind: FaultKind


def run_shards(
    subject: Subject, job: Job, shards: Sequence[Shard], executor: Executor | None
) -> Generator[tuple[Shard, ShardResult]]:
    """Yield results as they finish."""
    if executor is None:
        for shard in shards:
            yield shard, run_shard(subject, job.setting, job.kind, shard)
    elif shards:
        yield from _run_remotely(subject, cloudpickle.dumps(job), shards, executor)


def _run_remotely(
    subject: Subject, job: bytes, shards: Sequence[Shard], executor: Executor
) -> Iterator[tuple[Shard, ShardResult]]:
    """A subject can be gigabytes, so it travels only after a worker has answered that it lacks it."""
    token = subject.examination.token
    _at_home[token] = subject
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
                    future = executor.submit(_work, token, parcel if carrying else b"", job, shard)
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


def _work(token: str, parcel: bytes, packed_job: bytes, shard: Shard) -> ShardResult | None:
    with _lock:
        subject = _at_home.get(token) or _received.get(token)
        if subject is None and parcel:
            _received.clear()
            subject = _received[token] = cloudpickle.loads(parcel)
    if subject is None:
        return None
    if os.getpid() != _loading_process:
        part(framework_of(subject.model), "loading").after_fork()
    job: Job = cloudpickle.loads(packed_job)
    with subject.running():
        # Classes travel by name, so a worker may have other code for them. Its own hardware is no such change.
        identity = replace(subject.examination.identity, arithmetic=job.identity.arithmetic)
        if changed := identity.change_from(job.identity):
            raise Refuted(f"a worker's {changed} differs from the one here")
        return run_shard(subject, job.setting, job.kind, shard)
