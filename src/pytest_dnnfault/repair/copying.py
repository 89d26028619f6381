"""The copy of the user's model that a repair works on."""

from typing import Any

from ..frameworks import framework_of, part
from ..frameworks.learning import Learner
from ..frameworks.samples import Batch


def new_learner(model: Any, probe: Batch) -> Learner:
    """A learner on a copy of the model."""
    learning = part(framework_of(model), "learning")
    learner: Learner = learning.learner(learning.clone(model), probe)
    return learner
