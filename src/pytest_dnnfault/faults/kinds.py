"""Single faults. Each is immutable, and its `repr` pastes into a test."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..errors import check_integer

FLIP = "flip"
STUCK_AT_0 = "stuck-at-0"
STUCK_AT_1 = "stuck-at-1"
KINDS = (FLIP, STUCK_AT_0, STUCK_AT_1)

Corrupter = Callable[[Any], Any]
FaultKind = str | Corrupter


def _check_fields(fault: "Fault", *fields: str) -> None:
    if not isinstance(fault.site, str):
        raise TypeError(f"The site must be a site's name, not {fault.site!r}.")
    for name in fields:
        # NumPy integers become plain ones, so that the repr needs no import.
        object.__setattr__(fault, name, check_integer(f"The {name}", getattr(fault, name), 0))


@dataclass(frozen=True)
class BitFlip:
    """Invert one stored bit.

    Args:
        site: The exact name of a site, as `Subject.sites` lists them.
        index: Which value, counted row-major in one sample's output or in the weight.
        bit: Counted from 0, the least significant. The sign of a float32 is bit 31.
    """

    site: str
    index: int
    bit: int

    def __post_init__(self) -> None:
        _check_fields(self, "index", "bit")

    @property
    def kind(self) -> FaultKind:
        """What a campaign takes as `fault=` to draw faults like this one."""
        return FLIP

    def __repr__(self) -> str:
        return f"BitFlip({self.site!r}, index={self.index}, bit={self.bit})"


@dataclass(frozen=True)
class StuckAt:
    """Hold one stored bit at a fixed value.

    Args:
        site: The exact name of a site, as `Subject.sites` lists them.
        index: Which value, counted row-major in one sample's output or in the weight.
        bit: Counted from 0, the least significant. The sign of a float32 is bit 31.
        value: 0 or 1.
    """

    site: str
    index: int
    bit: int
    value: int

    def __post_init__(self) -> None:
        _check_fields(self, "index", "bit")
        object.__setattr__(self, "value", check_integer("The stuck value", self.value, 0, 1))

    @property
    def kind(self) -> FaultKind:
        """What a campaign takes as `fault=` to draw faults like this one."""
        return STUCK_AT_1 if self.value else STUCK_AT_0

    def __repr__(self) -> str:
        return f"StuckAt({self.site!r}, index={self.index}, bit={self.bit}, value={self.value})"


@dataclass(frozen=True)
class Corruption:
    """Replace one value by a function of it.

    Args:
        site: The exact name of a site, as `Subject.sites` lists them.
        index: Which value, counted row-major in one sample's output or in the weight.
        function: Maps a NumPy array of clean values to faulty ones, element by element.
    """

    site: str
    index: int
    function: Corrupter

    def __post_init__(self) -> None:
        _check_fields(self, "index")

    @property
    def bit(self) -> int:
        """Always 0, for the trial table: the whole value is replaced."""
        return 0

    @property
    def kind(self) -> FaultKind:
        """What a campaign takes as `fault=` to draw faults like this one."""
        return self.function

    def __repr__(self) -> str:
        return f"Corruption({self.site!r}, index={self.index}, function={kind_name(self.function)})"


Fault = BitFlip | StuckAt | Corruption


def kind_name(kind: FaultKind) -> str:
    """How tables and messages name a kind of fault."""
    if isinstance(kind, str):
        return kind
    return getattr(kind, "__name__", type(kind).__name__)


def fault_source(site: str, index: int, bit: int, kind: str) -> str:
    """The code of the fault that a row of a trial table stands for."""
    if kind == FLIP:
        return repr(BitFlip(site, index, bit))
    if kind in KINDS:
        return repr(StuckAt(site, index, bit, int(kind == STUCK_AT_1)))
    return f"Corruption({site!r}, index={index}, function={kind})"
