"""A model as it was found to be on samples of one shape, with all that was worked out from that."""

import operator
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from ..analysis.classes import Classes
from ..backends.graph import Linear
from ..backends.joining import Cut
from ..backends.outputs import Gathering, has_several_outputs
from ..backends.protocol import Computation
from ..columns import Array, Ints
from ..data.samples import Batch, Bookmark, Samples
from ..engine.chunk import Chunk
from ..engine.engine import Engine
from ..errors import check_integer
from ..pools.pooler import Pooler
from ..tasks.detection_boxes import is_box_list
from ..tasks.protocol import Clues, Judge
from ..tasks.structured import Fitted, Probing, StructuredTask
from ..witness.witness import Witness
from .chunks import ChunkCache
from .definition import Definition
from .identity import Identity

_SCAN_BATCH = 256
# What the Python objects of one site's operations take, as measured on ResNet-18 and DistilBERT.
_BYTES_PER_SITE = 8192


class Examination:
    """Build and use it in inference mode. It serves the samples of one shape, whose `numbers` it has.

    The judge and all that needs it are made on first use, since injecting a fault needs no task.

    Args:
        definition: The subject.
        shape: The shape's number.
        obstacle: A reason to find the sites without a graph.
        lead: That of another shape, with which it shares all that does not depend on the shape.
    """

    def __init__(
        self, definition: Definition, shape: int, obstacle: str | None, lead: "Examination | None" = None
    ) -> None:
        self.definition = definition
        self.shape = shape
        self._lead = lead
        model = definition.model
        samples = definition.samples
        self.numbers = np.flatnonzero(samples.shape_of == shape)
        chosen = _probe_samples(samples, self.numbers)
        probes = samples.take(chosen) if lead is None else Bookmark(samples, chosen)
        singles = partial(_singles, samples, self.numbers)
        self._task: Fitted
        if (
            lead is not None
            and lead.engine.adapter.batchable
            and not isinstance(definition.task, StructuredTask)
        ):
            self._task = lead._task
        else:
            call = partial(definition.backend.call, model)
            try:
                returned = call(probes)
            except Exception:
                # If it fails on one sample too, this raises.
                probes = probes[1:]
                returned = call(probes)
                obstacle = "it takes one sample at a time"
            self._task = _fitted(
                definition, Probing(definition.backend, model, probes, returned, singles), lead
            )
            del returned
        obstacle = obstacle or self._task.obstacle
        adapter = definition.backend.adapt(model, probes, singles, self._task.judged, obstacle)
        like = None if lead is None else lead.engine
        self.engine: Engine = Engine(
            adapter, probes, plain=definition.plain, memory=definition.memory, like=like
        )
        self.identity: Identity
        if lead is None:
            self.identity = Identity.of(adapter, self._computation(), samples)
        else:
            self.identity = replace(lead.identity, computation=self._computation())
        self.held_bytes = _held_bytes(self.engine)
        self._parts = list(adapter.parts())
        self._held_chunks: list[Chunk] = [] if lead is None else lead._held_chunks

    def _computation(self) -> Computation:
        """It costs one forward pass of one sample."""
        computation = self.engine.adapter.computation()
        if isinstance(self._task.judged, Gathering):
            # The user's own code reads those outputs, and an edit to it would go unseen.
            return replace(computation, complete=False, lacks_only_task=computation.complete)
        return computation

    @cached_property
    def judge(self) -> Judge:
        definition = self.definition
        clues = Clues(
            outputs=self.engine.probe_outputs,
            last_step=self.engine.adapter.last_step,
            labels=definition.samples.labels,
            class_names=definition.class_names,
            threshold=definition.threshold,
            declared=definition.declared_task is not None,
            channel_axis=definition.backend.channel_axis,
        )
        judge = self._task.judge_for(clues)
        if self._lead is not None and judge.class_count != self._lead.judge.class_count:
            raise ValueError(
                f"The model has {self._lead.judge.class_count} classes on sample {self._lead.numbers[0]}, and "
                f"{judge.class_count} on sample {self.numbers[0]}. If it gives scores for each pixel or token, "
                "give Subject that task, with the axis of the classes."
            )
        return judge

    @cached_property
    def classes(self) -> Classes | None:
        """None under a task that has none."""
        if not self.judge.class_count:
            return None
        labels = self.definition.samples.labels
        names = self.definition.class_names
        own_names = self.definition.samples.class_names
        if names is None and own_names is not None and len(own_names) == self.judge.class_count:
            names = own_names
        classes = Classes(self.judge.class_count, names)
        if labels is not None:
            check_integer("A label", labels.max(), 0, len(classes) - 1)
        return classes

    @cached_property
    def witness(self) -> Witness:
        lead = None if self._lead is None else self._lead.witness
        return Witness(self.engine, self.judge, self.definition.samples, self.numbers, lead)

    @property
    def decodes_itself(self) -> bool:
        """Whether the engine's outputs are raw ones, which the model goes on to decode."""
        return isinstance(self._task.judged, Cut)

    @property
    def may_pool(self) -> bool:
        """Not where the user asked for the plain executor, or the model has contradicted a shortcut."""
        engine = self.engine
        graph_was_dropped = engine.adapter.graph is not None and engine.program is None
        return not (self.definition.plain or graph_was_dropped or engine.refutation)

    @cached_property
    def pooler(self) -> Pooler:
        pooler = Pooler(self.engine, self.judge)
        if self._lead is not None and list(self._lead.engine.site_named) == list(self.engine.site_named):
            pooler.gains = self._lead.pooler.gains
        return pooler

    @cached_property
    def chunks(self) -> ChunkCache:
        return ChunkCache(self.engine, self.witness, self.definition.samples, self._held_chunks)

    def forward_all(self) -> Iterator[tuple[Ints, Array]]:
        """The model's own outputs on its samples, a batch at a time, each with its samples' numbers."""
        for numbers, batch in self.definition.samples.batches_among(self.numbers, self.engine.batch_size):
            yield numbers, self.engine.forward(batch)

    def forget_answers(self) -> None:
        """Drop all that the model said of its samples."""
        for name in ("witness", "chunks"):
            vars(self).pop(name, None)
        self._held_chunks[:] = [chunk for chunk in self._held_chunks if chunk.engine is not self.engine]

    def has_same_parts(self) -> bool:
        """Faults are written into these very objects, so an equal layer in the place of one is a change."""
        parts = list(self.engine.adapter.parts())
        return len(parts) == len(self._parts) and all(map(operator.is_, parts, self._parts))

    def is_current(self) -> bool:
        """Whether the model and the data are still those that were examined."""
        if not self.has_same_parts():
            return False
        return Identity.of(self.engine.adapter, self._computation(), self.definition.samples) == self.identity

    def computes_the_same(self) -> bool:
        """The same, once the lead is known to be current. An edit may show on this shape alone."""
        return self._computation() == self.identity.computation


def _fitted(definition: Definition, probing: Probing, lead: Examination | None) -> Fitted:
    """The task, with the outputs of this model that it judges."""
    task = definition.task
    if isinstance(task, StructuredTask):
        return task.fitted(probing)
    if is_box_list(probing.returned):
        raise ValueError(
            "The model returns a list of boxes, as a detector does. Give Subject task=Detection()."
        )
    if lead is None and task.output is None and has_several_outputs(probing.returned):
        call = partial(definition.backend.call, definition.model)
        task.confirm_usual_output(call, probing.returned, definition.samples)
    return Fitted(judged=task.output, judge_for=task.judge_for)


def _singles(samples: Samples, numbers: Ints) -> Iterator[Batch]:
    return (batch for _, batch in samples.batches_among(numbers, 1))


def _probe_samples(samples: Samples, numbers: Ints) -> Ints:
    """Two of these samples, to trace the model on.

    A text model skips its attention mask when nothing is padded, so the most padded one is taken.
    """
    if not any(array.dtype.kind in "bi" for array in samples.take(numbers[:1]).arrays):
        return numbers[[0, -1]]
    zeros = [
        sum((array == 0).reshape(len(array), -1).sum(1) for array in batch.arrays)
        for _, batch in samples.batches_among(numbers, _SCAN_BATCH)
    ]
    from_the_end = int(np.concatenate(zeros)[::-1].argmax())
    return numbers[[0, -1 - from_the_end]]


def _held_bytes(engine: Engine) -> int:
    """About what an examination holds apart from its chunks, and from what it shares with the lead."""
    held = engine.probe_outputs.nbytes
    if engine.program is not None:
        # A kernel that is computed from stored weights could depend on the shape, so it is not shared.
        pairs = zip(engine.program.weight_bytes, engine.program.footprints, strict=True)
        held += sum(size for size, each in pairs if isinstance(each, Linear) and each.kernel_name is None)
    return held + _BYTES_PER_SITE * len(engine.sites)
