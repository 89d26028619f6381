"""What a user describes: a model, its clients and a test set."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..backends.bounds import Place, Range
from ..backends.learning import Training
from ..backends.registry import open_model
from ..digests import digest
from ..errors import listing
from ..loaded import is_instance
from ..remedies.calibration import HeldElsewhere
from ..subject.subject import Subject
from .clients import levels_of_deployment
from .identity import model_digest, samples_digest, training_digest
from .parties import Client, Deployment, labelled
from .ranges import levels_passed, ranges_of
from .splits import Splits
from .transport.messages import RepairError


class Federation(HeldElsewhere):
    """A PyTorch or Keras model, its clients (or a Deployment), and a test set for the final figures.

    Args:
        model: The model, or the path of a saved one. A repair leaves it as it is.
        clients: A list of `Client`s or of their training data, or a `Deployment`.
        test: (inputs, labels), or a data set with labels.
        training: How the clients train.
        class_names: One for each score.
    """

    def __init__(
        self,
        model: Any,
        clients: Sequence[Client | Any] | Deployment,
        test: Any,
        *,
        training: Training | None = None,
        class_names: Sequence[str] | None = None,
    ) -> None:
        self.model = open_model(model)
        self.training = training or Training()
        self.class_names = class_names
        self.test = labelled(test, self.model, "The test set")
        self.clients = clients if isinstance(clients, Deployment) else _named(clients)

    def identity(self) -> str | None:
        """A digest of the model, the data and the training settings as they are now.

        Two repairs with the same options and the same identity have the same result. A Deployment's data
        cannot be read from here, and counts as fixed.

        Returns:
            None where it cannot be known, and so no earlier repair may be used.
        """
        if not isinstance(self.clients, Deployment) and any(map(_has_stream, self.clients.values())):
            return None
        try:
            return self._digest()
        except Exception:
            # The repair meets the same error, and can say which client it came from.
            return None

    def _digest(self) -> str:
        return digest(
            None if self.class_names is None else list(self.class_names),
            training_digest(self.training),
            model_digest(self.model, self.test, self.training),
            samples_digest(self.test),
            self._clients_digest(),
        )

    def _clients_digest(self) -> str:
        if isinstance(self.clients, Deployment):
            return digest(self.clients)
        by_name = {}
        for name, client in self.clients.items():
            splits = Splits.of(client, self.model)
            chosen = None if splits.chosen is None else splits.training.rows[splits.chosen].tolist()
            by_name[name] = [*map(samples_digest, splits.data_sets), chosen]
        return digest(by_name)

    def _ranges(self, subject: Subject, places: Sequence[Place]) -> dict[Place, Range]:
        if isinstance(self.clients, Deployment):
            return ranges_of(levels_of_deployment(self.clients, subject, places), places)
        passed = []
        for name, client in self.clients.items():
            try:
                passed.append(levels_passed(subject, Splits.of(client, subject.model).data_sets, places))
            except Exception as error:
                raise RepairError(f"Client {name!r} failed: {type(error).__name__}: {error}") from error
        return ranges_of(np.logical_or.reduce(passed), places)


def _has_stream(client: Client) -> bool:
    """Reading a stream may use it up, and leave nothing for the repair."""
    sets = [getattr(data, "dataset", data) for data in (client.train, client.validation)]
    return any(is_instance(each, "torch.utils.data", "IterableDataset") for each in sets)


def _named(clients: Sequence[Client | Any]) -> dict[str, Client]:
    given = [each if isinstance(each, Client) else Client(each) for each in clients]
    names = [str(client.name or f"client {number}") for number, client in enumerate(given, 1)]
    if not given:
        raise ValueError("A federation needs at least one client.")
    if repeated := [name for name, uses in Counter([*names, "server"]).items() if uses > 1]:
        raise ValueError(
            f"Clients need different names, other than 'server', but {listing(repeated)} is taken."
        )
    return dict(zip(names, given, strict=True))
