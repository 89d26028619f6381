"""Watches the kernels beneath PyTorch's functions, whose tags tell what a function's name cannot."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .observer import tensors_in

_MASK_TYPES = (torch.bool, torch.uint8)


class KernelWatch(TorchDispatchMode):
    """Since the last `reset`: whether a kernel drew random numbers, or sized its output by values."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.reset()

    def reset(self) -> None:
        self.drew_at_random = False
        self.sized_by_values = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Nothing is compiled meanwhile, and shielding this mode would import the compiler, which takes seconds.
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.sized_by_values |= _sizes_by_values(func, args, kwargs)
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        # Attention and dropout carry the tag even where their rate is zero.
        generators = [torch.default_generator, *torch.cuda.default_generators]
        generators += [each for each in (*args, *kwargs.values()) if isinstance(each, torch.Generator)]
        before = [generator.get_state() for generator in generators]
        result = func(*args, **kwargs)
        for generator, state in zip(generators, before, strict=True):
            self.drew_at_random |= not torch.equal(generator.get_state(), state)
        return result


def _sizes_by_values(kernel: Any, args: Any, kwargs: Any) -> bool:
    if kernel.namespace == "torchvision" and "nms" in kernel.name():
        return True
    if torch.Tag.dynamic_output_shape not in kernel.tags:
        return False
    if kernel is torch.ops.aten.index.Tensor:
        return any(index.dtype in _MASK_TYPES for index in tensors_in(args[1]))
    return kwargs.get("output_size") is None
