"""Single faults. Each is immutable, and its `repr` pastes into a test."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..errors import check_integer

FLIP, STUCK_AT_0, STUCK_AT_1 = KINDS = ("flip", "stuck-at-0", "stuck-at-1")

Corrupter = Callable[[Any], Any]
FaultKind = str | Corrupter


def _check_place(fault: "Fault", *fields: str) -> None:
    if not isinstance(fault.site, str):
        raise TypeError(f"The site must be a site's name, not {fault.site!r}.")
    for name in fields:
        # NumPy integers become plain ones, so that the repr needs no import.
        object.__setattr__(fault, name, check_integer(f"The {name}", getattr(fault, name), 0))


@dataclass(frozen=True)
class BitFlip:
    """Invert one stored bit. `index` is row-major in one sample's output, or in the weight."""

    site: str
    index: int
    bit: int

    def __post_init__(self) -> None:
        _check_place(self, "index", "bit")

    @property
    def kind(self) -> FaultKind:
        return FLIP

    def __repr__(self) -> str:
        return f"BitFlip({self.site!r}, index={self.index}, bit={self.bit})"


@dataclass(frozen=True)
class StuckAt:
    """Hold one stored bit at `value`, 0 or 1."""

    site: str
    index: int
    bit: int
    value: int

    def __post_init__(self) -> None:
        _check_place(self, "index", "bit")
        object.__setattr__(self, "value", check_integer("The stuck value", self.value, 0, 1))

    @property
    def kind(self) -> FaultKind:
        return STUCK_AT_1 if self.value else STUCK_AT_0

    def __repr__(self) -> str:
        return f"StuckAt({self.site!r}, index={self.index}, bit={self.bit}, value={self.value})"


@dataclass(frozen=True)
class Corruption:
    """Replace one value by `function(values)`, which maps a NumPy array element by element."""

    site: str
    index: int
    function: Corrupter

    def __post_init__(self) -> None:
        _check_place(self, "index")

    @property
    def bit(self) -> int:
        return 0

    @property
    def kind(self) -> FaultKind:
        return self.function

    def __repr__(self) -> str:
        return f"Corruption({self.site!r}, index={self.index}, function={kind_name(self.function)})"


Fault = BitFlip | StuckAt | Corruption


def kind_name(kind: FaultKind) -> str:
    return kind if isinstance(kind, str) else getattr(kind, "__name__", type(kind).__name__)


def fault_source(site: str, index: int, bit: int, kind: str) -> str:
    """The code of the fault that a row of a trial table stands for."""
    if kind == FLIP:
        return repr(BitFlip(site, index, bit))
    if kind in KINDS:
        return repr(StuckAt(site, index, bit, int(kind == STUCK_AT_1)))
    return f"Corruption({site!r}, index={index}, function={kind})"
