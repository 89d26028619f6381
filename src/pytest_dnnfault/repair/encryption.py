"""The shared key. Sums travel under CKKS, which the server can add but not read; the rest under AES-GCM."""

import hashlib
import io
import os
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import require_extra
from ..frameworks.learning import Array

_DEGREE, _MODULI, _SCALE = 4096, [60, 49], 2.0**40
_SLOTS, _NONCE = _DEGREE // 2, 12
# A sum wraps around, without any error, near 2**19.
_LARGEST_SUM = 2.0**18


class WrongKeyError(ValueError):
    pass


class Key:
    def __init__(self, secret: bytes) -> None:
        import tenseal
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        self._context = tenseal.context_from(secret, n_threads=1)
        self._cipher = AESGCM(hashlib.sha256(secret).digest())

    @classmethod
    def read(cls, path: str | PathLike[str]) -> "Key":
        try:
            return cls(Path(path).read_bytes())
        except (ValueError, RuntimeError) as error:
            raise ValueError(f"{path} is not a key from create_key.") from error

    @property
    def public(self) -> bytes:
        """What the server needs to add ciphertexts: the parameters, and no key."""
        return _serialized(self._context, secret=False)

    def seal(self, data: bytes) -> bytes:
        nonce = os.urandom(_NONCE)
        return nonce + self._cipher.encrypt(nonce, data, None)

    def unseal(self, data: bytes) -> bytes:
        from cryptography.exceptions import InvalidTag

        try:
            return self._cipher.decrypt(data[:_NONCE], data[_NONCE:], None)
        except InvalidTag:
            raise WrongKeyError("its key is not the federation's") from None

    def encrypt(self, vector: Array, clients: int) -> bytes:
        import tenseal

        if (largest := np.abs(vector).max()) > _LARGEST_SUM / clients:
            raise ValueError(
                f"A value of {largest:.3g} is too large to encrypt; the limit is {_LARGEST_SUM / clients:.3g}. "
                "Training has probably diverged: lower the learning rate."
            )
        pieces = (vector[at : at + _SLOTS].tolist() for at in range(0, len(vector), _SLOTS))
        return _packed([tenseal.ckks_vector(self._context, piece).serialize() for piece in pieces])

    def decrypt(self, data: bytes) -> Array:
        import tenseal

        return np.concatenate(
            [tenseal.ckks_vector_from(self._context, piece).decrypt() for piece in _pieces(data)]
        )


class NoKey:
    """Stands in for a key when encryption is off."""

    public = b""

    def seal(self, data: bytes) -> bytes:
        return data

    unseal = seal

    def encrypt(self, vector: Array, clients: int) -> bytes:
        return vector.astype("<f8").tobytes()

    def decrypt(self, data: bytes) -> Array:
        return np.frombuffer(data, "<f8")


def add_up(public: bytes, vectors: Sequence[bytes]) -> bytes:
    """The server's whole part: the sum of vectors that it cannot read."""
    if not public:
        return bytes(np.sum([np.frombuffer(vector, "<f8") for vector in vectors], axis=0).tobytes())
    import tenseal

    context, sums = tenseal.context_from(public, n_threads=1), []
    for pieces in zip(*map(_pieces, vectors), strict=True):
        total, *others = (tenseal.ckks_vector_from(context, piece) for piece in pieces)
        for other in others:
            total.add_(other)
        sums.append(total.serialize())
    return _packed(sums)


def new_secret() -> bytes:
    require_extra("tenseal", "federated")
    import tenseal

    symmetric = tenseal.ENCRYPTION_TYPE.SYMMETRIC
    context = tenseal.context(
        tenseal.SCHEME_TYPE.CKKS, _DEGREE, coeff_mod_bit_sizes=_MODULI, encryption_type=symmetric, n_threads=1
    )
    context.global_scale = _SCALE
    return _serialized(context, secret=True)


def create_key(path: str | PathLike[str]) -> None:
    """Write a new key that only its owner can read. Give it to every client, and never to the server."""
    secret = new_secret()
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(secret)


def _serialized(context: Any, secret: bool) -> bytes:
    return bytes(context.serialize(save_secret_key=secret, save_galois_keys=False, save_relin_keys=False))


def _packed(pieces: Sequence[bytes]) -> bytes:
    return b"".join(len(piece).to_bytes(4) + piece for piece in pieces)


def _pieces(data: bytes) -> list[bytes]:
    stream, pieces = io.BytesIO(data), []
    while size := stream.read(4):
        pieces.append(stream.read(int.from_bytes(size)))
    return pieces
