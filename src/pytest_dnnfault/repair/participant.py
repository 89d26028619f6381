"""A client's side of a repair: it carries out a request on its own data, and answers with sums."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash

from ..analysis.intervals import Ints
from ..frameworks.learning import Array, Learner, Training
from ..frameworks.samples import Batch, Samples
from . import refit
from .copying import load_weights, new_learner
from .federation import Client, labelled
from .messages import COUNT_UNIT, Request, Sums
from .observation import Observation, observe, tallies
from .selection import choose
from .vectors import flattened

CONTROL, ANNMD, BALANCED = "control", "annmd", "balanced"
_ABSENT = -1e4
_FOCUS_WEIGHT = 2.0


class Participant:
    """`learner` may be shared by the clients of one process, since every request brings its weights."""

    def __init__(
        self, model: Any, client: Client, training: Training | None = None, learner: Learner | None = None
    ) -> None:
        self._training = training
        self._data = labelled(client.train, model, "Its training data")
        self._unseen = client.validation is not None
        if self._unseen:
            self._validation = labelled(client.validation, model, "Its validation data")
            self._train_rows, self._validation_rows = (
                np.arange(len(self._data)),
                np.arange(len(self._validation)),
            )
        elif len(self._data) < 2:
            raise ValueError("It needs at least two samples, to set some aside for validation.")
        else:
            rows, aside = np.random.default_rng(0).permutation(len(self._data)), max(1, len(self._data) // 5)
            self._validation, self._validation_rows, self._train_rows = self._data, rows[:aside], rows[aside:]
        self._observations: dict[int, tuple[bytes, Observation]] = {}
        self._learner = learner or new_learner(model, self._data)

    def answer(self, request: Request, position: int, clients: int) -> Sums:
        fields, learner = request.fields, self._learner
        load_weights(learner, request.arrays["weights"])
        if fields.get("known_answer"):
            fields["known_answer"].confirm(learner)
        slot = np.arange(clients) == position
        held_out = self._observed(request, self._validation, self._validation_rows)
        predictions, head = held_out.predictions, request.arrays.get("head")
        if head is not None:
            predictions = (self._reduced(request, held_out) @ head[:, :-1].T + head[:, -1]).argmax(1)
        results = tallies(predictions, held_out.known_labels, held_out.classes)
        sums = {
            "validation": results * COUNT_UNIT,
            "clients": results.sum(1)[:, None] * slot * COUNT_UNIT,
            "feature_sizes": slot * np.log2(np.abs(held_out.features).max() + 1e-30),
        }
        seen = None
        if fields.get("diagnose"):
            seen = self._observed(request, self._data, self._train_rows)
            used = self._settings(fields).samples_from(len(self._train_rows))
            sums |= {
                "train": seen.tallies() * COUNT_UNIT,
                "census": np.array([used, self._unseen]) * COUNT_UNIT,
            }
        if "refit" in fields:
            seen, total = self._observed(request, self._data, self._train_rows), fields["refit"]["total"]
            if head is None:
                sums |= refit.feature_sums(
                    self._reduced(request, seen), seen.known_labels, seen.classes, total
                )
            else:
                sums |= refit.loss_sums(self._reduced(request, seen), seen.known_labels, head, total)
        if "train" in fields:
            sums["update"] = self._update(request, seen, held_out.classes, position)
        if broken := [name for name, values in sums.items() if not np.isfinite(values).all()]:
            raise ValueError(
                f"Its {broken[0]} holds NaN or infinity. Check its data, or lower the learning rate."
            )
        return sums

    def _observed(self, request: Request, samples: Samples, rows: Ints) -> Observation:
        """Successive requests often bring the same weights."""
        digest = xxhash.xxh3_128_digest(request.arrays["weights"].tobytes())
        if id(rows) not in self._observations or self._observations[id(rows)][0] != digest:
            self._observations[id(rows)] = digest, observe(self._learner, samples, rows)
        return self._observations[id(rows)][1]

    @staticmethod
    def _reduced(request: Request, seen: Observation) -> Array:
        """The features as a refit sees them: few enough, and small enough to encrypt their sums."""
        features = (
            seen.features @ request.arrays["projection"] if "projection" in request.arrays else seen.features
        )
        return np.asarray(features.astype(float) / request.fields["refit"]["scale"])

    def _settings(self, fields: dict[str, Any]) -> Training:
        if self._training is None and fields["training"] is None:
            raise ValueError("Functions do not travel to clients. Its loader must return the Training too.")
        return self._training or Training(**fields["training"])

    def _update(self, request: Request, seen: Observation | None, classes: int, slot: int) -> Array:
        """The change of the weights, times this client's share of the round's samples."""
        task, training, rows = request.fields["train"], self._settings(request.fields), self._train_rows
        rng, count = np.random.default_rng([*task["seed"], slot]), training.samples_from(len(rows))
        assert self._data.labels is not None
        labels, offsets = self._data.labels[rows], None
        if task["method"] == ANNMD and seen is not None:
            chosen = choose(seen, task["underfit"], task["overfit"], count, rng)
        elif task["method"] == BALANCED:
            weights = np.where(np.isin(labels, task["focus"]), _FOCUS_WEIGHT, 1)
            chosen = rng.choice(len(rows), count, replace=False, p=weights / weights.sum())
            # With its own class shares in the softmax, a client does not teach the model its skew.
            own, overall = np.bincount(labels, minlength=classes), np.array(task["class_counts"])
            offsets = np.where(own > 0, np.log(np.maximum(own, 1) / np.maximum(overall, 1)), _ABSENT)
        else:
            chosen = rng.permutation(len(rows))[:count]
        self._learner.train(
            self._batches(rows[chosen], training, rng), training, offsets, int(rng.integers(2**31))
        )
        change = flattened(self._learner.weights()).astype(float) - request.arrays["weights"]
        return np.asarray(change * (count / task["total"]))

    def _batches(
        self, rows: Ints, training: Training, rng: np.random.Generator
    ) -> Iterator[tuple[Batch, Array]]:
        """Batches of even size: a last one of a few samples would jolt the weights just before they are sent."""
        assert self._data.labels is not None
        for _ in range(training.local_epochs):
            for batch in np.array_split(
                rng.permutation(rows), max(1, round(len(rows) / training.batch_size))
            ):
                yield self._data.take(batch), self._data.labels[batch]
