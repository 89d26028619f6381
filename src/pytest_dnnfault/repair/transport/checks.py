"""Check values, which show that a sum holds each client's answer to this very order, once.

Encryption hides the values from the server, but lets it add whichever ciphertexts it has. So each client appends
check values for every block of its answer, modulo the prime in which all sums are made:

    check = block . factors + pad(client, block)

The factors and pads follow from the order's secret, which the server never sees. The formula is linear, so the
sum of the checks must be (sum of the blocks) . factors + (sum of the pads). An old answer has other pads, a
missing or repeated one changes their sum, and an altered block changes the product.
"""

import hashlib

import numpy as np

from ...columns import Array, Ints, ceil_div
from .encryption import MODULUS, centred
from .fixed_point import Form

_BLOCK = 4096
# A block of such factors times half of a slot stays within 64 bits.
_FACTOR_BITS = 24
# An altered block passes all of them once in 2**48 tries.
_CHECKS_PER_BLOCK = 2


class Checks:
    """Of the answers to one order. The forms travel in the clear, so they are part of the seed."""

    def __init__(self, secret: bytes, forms: list[Form]) -> None:
        self._seed = secret + repr(forms).encode()

    def appended(self, slots: Ints, client: int) -> Ints:
        """The number of the slots, the slots and their check values, of the client at this position in the roster."""
        checks = self._products(slots) + self._pads(client, len(slots))
        return np.concatenate([[len(slots)], slots, centred(checks)])

    def verified(self, total: Ints, clients: int) -> Ints | None:
        """The sum of the slots alone, or None if its checks are wrong."""
        count = int(total[0]) // clients if len(total) else -1
        if count < 0 or len(total) != 1 + count + _check_count(count):
            return None
        slots, checks = np.split(total[1:], [count])
        expected: Array = self._products(slots) + sum(self._pads(client, count) for client in range(clients))
        return slots if np.array_equal(centred(expected), checks) else None

    def _products(self, slots: Ints) -> Array:
        factors = self._random("factors", _BLOCK * _CHECKS_PER_BLOCK).reshape(_BLOCK, -1) % 2**_FACTOR_BITS
        blocks = np.pad(slots, (0, _BLOCK - len(slots) % _BLOCK)).reshape(-1, _BLOCK)
        high = (blocks >> _FACTOR_BITS) @ factors
        low = (blocks & (2**_FACTOR_BITS - 1)) @ factors
        # Python's own whole numbers cannot overflow.
        products = (high.astype(object) * 2**_FACTOR_BITS + low) % MODULUS
        return np.asarray(products, np.int64).ravel()

    def _pads(self, client: int, count: int) -> Ints:
        return self._random(f"pads of {client} for {count}", _check_count(count)) % MODULUS

    def _random(self, purpose: str, count: int) -> Ints:
        """Numbers that are the same on every machine, and cannot be guessed."""
        return np.frombuffer(hashlib.shake_256(self._seed + purpose.encode()).digest(8 * count), "<i8")


def _check_count(slots: int) -> int:
    """Even an empty answer has checks."""
    return _CHECKS_PER_BLOCK * ceil_div(slots + 1, _BLOCK)
