"""Keeps `nn.TransformerEncoder` on ordinary tensors, with the scores that it gives on nested ones.

Given a padding mask in inference, the encoder drops the padded tokens and returns zeros in their place.
Under a watcher it would compute them instead, or hand its layers tensors that have no shape.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

Unwatched = Callable[[], AbstractContextManager[None]]


@contextmanager
def without_nested_tensors(model: nn.Module, unwatched: Unwatched) -> Iterator[None]:
    """`unwatched` hides this module's look at the mask, which is no step of the model."""
    with ExitStack() as undo:
        for module in model.modules():
            if isinstance(module, nn.TransformerEncoder) and getattr(module, "use_nested_tensor", False):
                module.use_nested_tensor = False
                undo.callback(setattr, module, "use_nested_tensor", True)
                hook = partial(_zero_padding, module, unwatched)
                undo.enter_context(module.layers[-1].register_forward_hook(hook, with_kwargs=True))
        yield


def _zero_padding(
    encoder: nn.TransformerEncoder,
    unwatched: Unwatched,
    layer: nn.Module,
    args: Any,
    kwargs: dict[str, Any],
    output: torch.Tensor,
) -> torch.Tensor:
    padding = kwargs.get("src_key_padding_mask")
    if padding is None or kwargs.get("src_mask") is not None or output.dim() != 3:
        return output
    if not torch.backends.mha.get_fastpath_enabled() or torch.is_autocast_enabled():
        return output
    with unwatched():
        padded = padding != 0
        pads_only_ends = bool((padded[:, 1:] >= padded[:, :-1]).all())
    if encoder.mask_check and not pads_only_ends:
        return output
    return output.masked_fill(padding.ne(0)[..., None], 0)
