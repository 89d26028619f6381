"""Class names and numbers, and the choice of classes that a gate judges."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import pandas as pd
from numpy.typing import NDArray

from ..errors import check_integer, check_probability, listing, unknown
from .intervals import Estimate
from .verdict import Check, Direction, Verdict

ClassRef = str | int
ClassChoice = ClassRef | Iterable[ClassRef] | None
Threshold = float | Mapping[Any, float]


class Classes:
    """The classes of a model. Users refer to one by name or by number."""

    def __init__(self, count: int, names: Sequence[str] | None = None) -> None:
        if names is not None and len(names) != count:
            raise ValueError(f"The model has {count} classes, but class_names has {len(names)}.")
        self.names = None if names is None else [str(name) for name in names]
        # ImageNet has two cranes; tables need one row for each.
        uses = Counter(self.names or ())
        distinct = [n if uses[n] == 1 else f"{n} ({i})" for i, n in enumerate(self.names or ())]
        self.labels: list[Any] = distinct or list(range(count))
        self._numbers = {label: number for number, label in enumerate(self.labels)}

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def index(self) -> pd.Index:
        return pd.Index(self.labels, name="class")

    def number(self, reference: ClassRef) -> int:
        if isinstance(reference, Integral):
            return check_integer("The class number", reference, 0, len(self) - 1)
        if reference not in self._numbers:
            raise unknown("class", reference, self.labels)
        return self._numbers[reference]

    def title(self, number: int) -> str:
        return f"class {self.labels[number]!r}"

    def numbers(self, choice: ClassChoice) -> list[int]:
        """The classes that a `classes` argument names, whether or not they have samples."""
        if choice is None or _is_present(choice):
            return list(range(len(self)))
        references = choice if isinstance(choice, Iterable) and not isinstance(choice, str) else [choice]
        if not (wanted := list(dict.fromkeys(map(self.number, references)))):
            raise ValueError("classes is empty, so the gate would judge nothing.")
        return wanted

    def select(self, choice: ClassChoice, present: NDArray[Any]) -> "Selection":
        """Resolve a gate's `classes` argument; `present` is true for classes that have samples."""
        wanted = self.numbers(choice)
        absent = [self.labels[number] for number in wanted if not present[number]]
        judged = [number for number in wanted if present[number]]
        if not absent:
            return Selection(judged)
        if _is_present(choice):
            return Selection(judged, notes=(f"Left out, with no samples: {listing(absent)}.",))
        problem = f'No samples of {listing(absent)}. Add some, or leave them out with classes="present".'
        return Selection(judged, problems=(problem,))

    def judge(
        self,
        gate: str,
        values: Estimate,
        direction: Direction,
        threshold: Threshold,
        choice: ClassChoice,
        present: NDArray[Any],
    ) -> Verdict:
        """Hold one estimate per class against a threshold, or against a mapping of them by class."""
        if isinstance(threshold, Mapping):
            limits = {self.number(k): check_probability("The threshold", v) for k, v in threshold.items()}
            choice = list(limits) if choice is None else choice
        else:
            limits = dict.fromkeys(range(len(self)), check_probability("The threshold", threshold))
        selection = self.select(choice, present)
        if missing := [self.labels[number] for number in selection.numbers if number not in limits]:
            raise ValueError(f"The mapping gives no threshold for {listing(missing)}.")
        checks = tuple(check_of(self.title(n), values, n, direction, limits[n]) for n in selection.numbers)
        return Verdict(gate, checks, selection.problems, selection.notes)


@dataclass(frozen=True)
class Selection:
    numbers: list[int]
    problems: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


def _is_present(choice: ClassChoice) -> bool:
    return isinstance(choice, str) and choice == "present"


def check_of(name: str, values: Estimate, at: Any, direction: Direction, threshold: float) -> Check:
    """The check of one entry of an array of estimates."""
    estimate, lower, upper = (float(column[at]) for column in values)
    return Check(name, estimate, lower, upper, direction, float(threshold))
