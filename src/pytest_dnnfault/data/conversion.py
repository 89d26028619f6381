"""Any framework's tensor as a NumPy array."""

from typing import Any

import numpy as np

from ..columns import Array
from ..loaded import is_instance


def to_numpy(value: Any) -> Array:
    """It shares the tensor's memory where it can. NumPy has no bfloat16 of its own, so that becomes float32."""
    if is_instance(value, "torch", "Tensor"):
        if str(value.dtype) == "torch.bfloat16":
            value = value.float()
        value = value.numpy(force=True)
    return np.asarray(value)
