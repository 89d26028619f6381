"""What a user describes: a model, its clients and a test set."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from os import PathLike
from typing import Any

from ..errors import check_integer, listing
from ..frameworks import open_model
from ..frameworks.learning import Training
from ..frameworks.samples import Samples, read_samples


@dataclass(frozen=True)
class Client:
    """`train` and `validation` are (inputs, labels), or any data set with labels that `Subject` takes.

    Without `validation`, a fifth of `train` is set aside.
    """

    train: Any
    validation: Any = None
    name: str | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class Deployment:
    """A running SuperLink at host:port, whose SuperNodes load their own data.

    `clients` is the number of SuperNodes that must take part. `key` is the file from `create_key` that they
    share. `node_arguments` go to the SuperNode through which this process joins.
    """

    address: str
    clients: int = field(kw_only=True)
    key: str | PathLike[str] | None = field(default=None, kw_only=True)
    root_certificates: str | PathLike[str] | None = field(default=None, kw_only=True)
    node_arguments: Sequence[str] = field(default=(), kw_only=True)

    def __post_init__(self) -> None:
        check_integer("clients", self.clients, 1)


class Federation:
    """A PyTorch or Keras model, its clients (or a Deployment), and a test set for the final figures."""

    def __init__(
        self,
        model: Any,
        clients: Sequence[Client | Any] | Deployment,
        test: Any,
        *,
        training: Training | None = None,
        class_names: Sequence[str] | None = None,
    ) -> None:
        self.model, self.training, self.class_names = open_model(model), training or Training(), class_names
        self.test = labelled(test, self.model, "The test set")
        self.clients = clients if isinstance(clients, Deployment) else _named(clients)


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


def labelled(data: Any, model: Any, what: str) -> Samples:
    pair = isinstance(data, tuple | list) and len(data) == 2
    samples = read_samples(data[0], data[1], model) if pair else read_samples(data, None, model)
    if samples.labels is None:
        raise ValueError(f"{what} has no labels. Give (inputs, labels), or a data set that yields both.")
    return samples
