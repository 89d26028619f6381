"""Check values, which show that a sum holds each client's answer to this very order, once.

Encryption hides the values from the server, but lets it add whichever ciphertexts it has. So each client appends
one check value for every block of its answer:

    check = block . factors + pad(client, block)

The factors and pads follow from the order's secret, which the server never sees. The formula is linear, so the
sum of the checks must be (sum of the blocks) . factors + (sum of the pads). An old answer has other pads, a
missing or repeated one changes their sum, and an altered block changes the product.
"""

import hashlib
import json

import numpy as np

from ...columns import Array
from .messages import Shapes

_BLOCK = 1024
# With factors this small, a check value is about as large as the values of its block.
_LARGEST_FACTOR = _BLOCK**-0.5
_LARGEST_PAD = 64.0
# Far above the noise of encryption, and so far below a pad that a wrong one passes once in 6e7 tries.
_TOLERANCE = 1e-6


class Checks:
    """Of the answers to one order. The shapes travel in the clear, so they are part of the seed."""

    def __init__(self, secret: bytes, shapes: Shapes) -> None:
        self._seed = secret + json.dumps(shapes).encode()
        self._size = sum(int(np.prod(shape)) for shape in shapes.values())
        self._starts = np.arange(0, self._size, _BLOCK)

    def appended(self, values: Array, client: int) -> Array:
        """The values of the client at this position in the roster, followed by their check values."""
        return np.concatenate([values, self._products(values) + self._pads(client)])

    def verified(self, total: Array, clients: int) -> Array | None:
        """The sum without its check values, or None if they are wrong."""
        if len(total) != self._size + len(self._starts):
            return None
        values, checks = np.split(total, [self._size])
        expected = self._products(values) + sum(self._pads(client) for client in range(clients))
        # Unencrypted values can be of any size, and are rounded to match.
        rounding = _BLOCK * np.spacing(np.maximum.reduceat(np.abs(values), self._starts))
        if not (np.abs(checks - expected) <= _TOLERANCE + rounding).all():
            return None
        return values

    def _products(self, values: Array) -> Array:
        factors = _LARGEST_FACTOR * self._uniform("factors", _BLOCK)
        return np.asarray(np.add.reduceat(values * np.resize(factors, self._size), self._starts))

    def _pads(self, client: int) -> Array:
        return _LARGEST_PAD * self._uniform(f"pads of {client}", len(self._starts))

    def _uniform(self, purpose: str, count: int) -> Array:
        """Numbers from -1 to 1, which are the same on every machine and cannot be guessed."""
        stream = hashlib.shake_256(self._seed + purpose.encode()).digest(4 * count)
        return np.asarray(np.frombuffer(stream, "<i4") / 2**31)
