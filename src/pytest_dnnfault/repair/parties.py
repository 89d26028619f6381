"""The clients of a federation, as a user describes them."""

from dataclasses import dataclass, field
from os import PathLike
from typing import Any

from ..data.reading import read_samples
from ..data.samples import Samples
from ..errors import check_integer


@dataclass(frozen=True)
class Client:
    """One party's data. Each set is (inputs, labels), or any data set with labels that `Subject` takes.

    Args:
        train: What it trains on. Or what `capture_script` returned, whose held-out data is then for validation.
        validation: What it judges each round's model on. Without it, a fifth of `train` is set aside.
        name: For errors and the history. By default "client 1", "client 2" and so on.
        chosen: Positions in `train`, as from `select_samples`. Each round of a repair trains on these samples,
            and the control on as many random ones.
    """

    train: Any
    validation: Any = None
    name: str | None = field(default=None, kw_only=True)
    chosen: Any = field(default=None, kw_only=True)


@dataclass(frozen=True)
class Deployment:
    """A running server, whose clients load their own data.

    Args:
        address: The server, as host:port.
        clients: How many clients must take part.
        token: A copy of the server's token file. Without it nobody can start a repair.
        key: The file from `create_key` that the clients have. Only `encrypt=False` does without.
        root_certificates: A file of the certificates to trust, instead of the system's.
    """

    address: str
    clients: int = field(kw_only=True)
    token: str | PathLike[str] = field(kw_only=True)
    key: str | PathLike[str] | None = field(default=None, kw_only=True)
    root_certificates: str | PathLike[str] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        check_integer("clients", self.clients, 1)


def labelled(data: Any, model: Any, what: str) -> Samples:
    """Read (inputs, labels), or a data set that has both. `what` is its name in an error."""
    if isinstance(data, tuple | list) and len(data) == 2:
        inputs, labels = data
        samples = read_samples(inputs, labels, model)
    else:
        samples = read_samples(data, None, model)
    if samples.labels is None:
        raise ValueError(f"{what} has no labels. Give (inputs, labels), or a data set that yields both.")
    if samples.shape_count > 1:
        raise ValueError(
            f"{what} has samples of several shapes. A repair trains in batches: resize or pad them."
        )
    return samples
