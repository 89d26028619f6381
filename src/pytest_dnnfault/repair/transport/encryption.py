"""The shared key. Sums travel under BFV, which the server can add but not read; the rest under AES-GCM."""

import hashlib
import hmac
import io
import os
from collections.abc import Sequence
from functools import lru_cache, partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from ...columns import Ints
from ...errors import require_extra

# The smallest parameters with 128 bits of security that leave room for slots of 49 bits.
_DEGREE = 4096
_MODULI = [60, 49]
# Sums are made modulo this prime of 49 bits, which gives a ciphertext `_DEGREE` slots.
MODULUS = 2**49 - 434_175
# The noise of so many ciphertexts is a tenth of what would spoil their sum.
MOST_CLIENTS = 1000
_NONCE_BYTES = 12
_LENGTH_BYTES = 4
_PLAIN = "<i8"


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
        try:
            self.encrypt(np.zeros(1, np.int64))
        except ValueError:
            raise ValueError("it is for another scheme than BFV, so make a new one") from None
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
            return self._cipher.decrypt(data[:_NONCE_BYTES], memoryview(data)[_NONCE_BYTES:], None)
        except InvalidTag:
            raise WrongKeyError from None

    def encrypt(self, slots: Ints) -> bytes:
        """Numbers within half of `MODULUS`, which are to be added to those of other clients."""
        import tenseal

        # Its wrapper, `bfv_vector`, takes a third longer, since it converts each piece three more times.
        vector = partial(tenseal._ts_cpp.BFVVector, self._context.data)
        pieces = (slots[start : start + _DEGREE].tolist() for start in range(0, len(slots), _DEGREE))
        return _packed([vector(piece).serialize() for piece in pieces])

    def decrypt(self, data: bytes) -> Ints:
        """The numbers from `encrypt`, or their exact sum from `add_up`."""
        import tenseal

        ciphertexts = (tenseal.bfv_vector_from(self._context, piece) for piece in _pieces(data))
        return np.concatenate([np.array(each.decrypt(), np.int64) for each in ciphertexts])


class NoKey:
    """Stands in for a key when encryption is off."""

    parameters = b""
    badge = b""

    def seal(self, data: bytes) -> bytes:
        return data

    def unseal(self, data: bytes) -> bytes:
        return data

    def encrypt(self, slots: Ints) -> bytes:
        return slots.astype(_PLAIN).tobytes()

    def decrypt(self, data: bytes) -> Ints:
        return np.frombuffer(data, _PLAIN)


def centred(numbers: Ints) -> Ints:
    """The same modulo `MODULUS`, and as near to zero as they can be, as decryption gives them."""
    return np.asarray((numbers % MODULUS + MODULUS // 2) % MODULUS - MODULUS // 2)


def add_up(parameters: bytes, vectors: Sequence[bytes]) -> bytes:
    """The sum of encrypted vectors, made without the key."""
    if not parameters:
        total = np.sum([np.frombuffer(vector, _PLAIN) for vector in vectors], axis=0)
        return NoKey().encrypt(centred(total))
    import tenseal

    context = _public_context(parameters)
    sums = []
    for pieces in zip(*map(_pieces, vectors), strict=True):
        total, *others = (tenseal.bfv_vector_from(context, piece) for piece in pieces)
        for other in others:
            total.add_(other)
        sums.append(total.serialize())
    return _packed(sums)


@lru_cache(maxsize=4)
def _public_context(parameters: bytes) -> Any:
    """Reading one takes longer than most sums."""
    import tenseal

    return tenseal.context_from(parameters, n_threads=1)


def new_secret() -> bytes:
    """The contents of a new key file."""
    require_extra("tenseal", "federated")
    import tenseal

    context = tenseal.context(
        tenseal.SCHEME_TYPE.BFV,
        _DEGREE,
        MODULUS,
        coeff_mod_bit_sizes=_MODULI,
        encryption_type=tenseal.ENCRYPTION_TYPE.SYMMETRIC,
        n_threads=1,
    )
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
