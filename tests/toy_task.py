"""A task from outside the package: a reading fails when it moves by more than a tolerance."""

from dataclasses import dataclass

import numpy as np

from pytest_dnnfault.extending import Judge, Task


@dataclass(frozen=True)
class Drift(Task, Judge):
    tolerance: float

    def judge_for(self, clues):
        return self

    def failed(self, clean, faulty):
        with np.errstate(all="ignore"):
            return ~(np.abs(faulty - clean) <= self.tolerance).all(1)
