"""The shared key. Sums travel under CKKS, which the server can add but not read; the rest under AES-GCM."""

import hashlib
import hmac
import io
import os
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from ...columns import Array
from ...errors import require_extra

# The smallest parameters with 128 bits of security that leave room for a scale of 2**40.
_DEGREE = 4096
_MODULI = [60, 49]
_SCALE = 2.0**40
_SLOTS = _DEGREE // 2
# A sum wraps around, without any error, near 2**19.
_LARGEST_SUM = 2.0**18
# Each encryption adds noise of about 1.3e-10. This is seven times that of a thousand of them.
_NOISE_CEILING = 3e-8
_NONCE_BYTES = 12
_LENGTH_BYTES = 4
_PLAIN = "<f8"


class WrongKeyError(ValueError):
    """Something was sealed with another key, or altered since."""


class Key:
    """What the clients and the test process share.

    Attributes:
        parameters: What the server needs to add ciphertexts. It holds no key.
        badge: Equal for the holders of one key, and no help in finding it.
    """

    def __init__(self, secret: bytes) -> None:
        import tenseal
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        self._context = tenseal.context_from(secret, n_threads=1)
        # The server has the rest of the file, so it could make the same AES key.
        if not self._context.has_secret_key():
            raise ValueError("it holds no secret")
        self._cipher = AESGCM(hashlib.sha256(secret).digest())
        self.parameters = _serialized(self._context, secret=False)
        self.badge = hmac.digest(b"badge", secret, "sha256")

    @classmethod
    def read(cls, path: str | PathLike[str]) -> "Key":
        """From a file that `create_key` wrote."""
        require_extra("tenseal", "federated")
        try:
            return cls(Path(path).read_bytes())
        except (ValueError, RuntimeError) as error:
            raise ValueError(f"{path} is not a key from create_key: {error}.") from error

    def seal(self, data: bytes) -> bytes:
        """Bytes that only a holder of the key can read or alter."""
        nonce = os.urandom(_NONCE_BYTES)
        return nonce + self._cipher.encrypt(nonce, data, None)

    def unseal(self, data: bytes) -> bytes:
        """The inverse of `seal`. It raises WrongKeyError for anything else."""
        from cryptography.exceptions import InvalidTag

        try:
            return self._cipher.decrypt(data[:_NONCE_BYTES], data[_NONCE_BYTES:], None)
        except InvalidTag:
            raise WrongKeyError from None

    def encrypt(self, vector: Array, clients: int) -> bytes:
        """A vector that is to be added to those of so many clients in all."""
        import tenseal

        largest = np.abs(vector).max()
        limit = _LARGEST_SUM / clients
        if largest > limit:
            raise ValueError(
                f"A value of {largest:.3g} is too large to encrypt; the limit is {limit:.3g}. "
                "Training has probably diverged: lower the learning rate."
            )
        pieces = (vector[start : start + _SLOTS].tolist() for start in range(0, len(vector), _SLOTS))
        return _packed([tenseal.ckks_vector(self._context, piece).serialize() for piece in pieces])

    def decrypt(self, data: bytes) -> Array:
        """The vector from `encrypt`, or the sum from `add_up`, to within the noise of encryption."""
        import tenseal

        ciphertexts = (tenseal.ckks_vector_from(self._context, piece) for piece in _pieces(data))
        values = np.concatenate([np.array(each.decrypt()) for each in ciphertexts])
        # What no client changed must stay as it is: a variance of zero cannot take any noise.
        values[np.abs(values) < _NOISE_CEILING] = 0
        return values


class NoKey:
    """Stands in for a key when encryption is off."""

    parameters = b""
    badge = b""

    def seal(self, data: bytes) -> bytes:
        return data

    def unseal(self, data: bytes) -> bytes:
        return data

    def encrypt(self, vector: Array, clients: int) -> bytes:
        return vector.astype(_PLAIN).tobytes()

    def decrypt(self, data: bytes) -> Array:
        return np.frombuffer(data, _PLAIN)


def add_up(parameters: bytes, vectors: Sequence[bytes]) -> bytes:
    """The sum of encrypted vectors, made without the key."""
    if not parameters:
        return bytes(np.sum([np.frombuffer(vector, _PLAIN) for vector in vectors], axis=0).tobytes())
    import tenseal

    context = tenseal.context_from(parameters, n_threads=1)
    sums = []
    for pieces in zip(*map(_pieces, vectors), strict=True):
        total, *others = (tenseal.ckks_vector_from(context, piece) for piece in pieces)
        for other in others:
            total.add_(other)
        sums.append(total.serialize())
    return _packed(sums)


def new_secret() -> bytes:
    """The contents of a new key file."""
    require_extra("tenseal", "federated")
    import tenseal

    context = tenseal.context(
        tenseal.SCHEME_TYPE.CKKS,
        _DEGREE,
        coeff_mod_bit_sizes=_MODULI,
        encryption_type=tenseal.ENCRYPTION_TYPE.SYMMETRIC,
        n_threads=1,
    )
    context.global_scale = _SCALE
    return _serialized(context, secret=True)


def create_key(path: str | PathLike[str]) -> None:
    """Write a new key for a deployment. Give it to every client and the test machine, and never to the server.

    Args:
        path: A file that does not exist yet. Only its owner will be able to read it.
    """
    write_private(path, new_secret())


def write_private(path: str | PathLike[str], secret: bytes) -> None:
    """Make a new file that only its owner can read."""
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(secret)


def _serialized(context: Any, secret: bool) -> bytes:
    return bytes(context.serialize(save_secret_key=secret, save_galois_keys=False, save_relin_keys=False))


def _packed(pieces: Sequence[bytes]) -> bytes:
    return b"".join(len(piece).to_bytes(_LENGTH_BYTES) + piece for piece in pieces)


def _pieces(data: bytes) -> list[bytes]:
    stream = io.BytesIO(data)
    pieces = []
    while length := stream.read(_LENGTH_BYTES):
        pieces.append(stream.read(int.from_bytes(length)))
    return pieces
