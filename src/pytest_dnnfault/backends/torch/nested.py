"""Keeps `nn.TransformerEncoder` on ordinary tensors, with the outputs that it gives on nested ones.

Given a padding mask in inference, the encoder drops the padded tokens and returns zeros in their place.
Under a watcher it would compute them instead, or hand its layers tensors that have no shape.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from ..attributes import override

Unwatched = Callable[[], AbstractContextManager[None]]


@contextmanager
def without_nested_tensors(model: nn.Module, unwatched: Unwatched) -> Iterator[None]:
    """`unwatched` hides this module's look at the mask, which is no step of the model."""
    with ExitStack() as undo:
        for module in model.modules():
            if isinstance(module, nn.TransformerEncoder) and getattr(module, "use_nested_tensor", False):
                override(undo, module, "use_nested_tensor", False)
                padding = _Padding(unwatched)
                undo.enter_context(module.register_forward_pre_hook(padding.note, with_kwargs=True))
                undo.enter_context(module.layers[-1].register_forward_hook(padding.zeroed))
        yield


class _Padding:
    """The tokens that one encoder would drop in its present call."""

    def __init__(self, unwatched: Unwatched) -> None:
        self._unwatched = unwatched
        self._mask: torch.Tensor | None = None

    def note(self, encoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = {**dict(zip(("src", "mask", "src_key_padding_mask"), args, strict=False)), **kwargs}
        padding = given.get("src_key_padding_mask")
        self._mask = None
        if padding is None or given.get("mask") is not None or padding.dim() != 2:
            return
        if not torch.backends.mha.get_fastpath_enabled() or torch.is_autocast_enabled():
            return
        with self._unwatched():
            padded = padding != 0
            pads_only_ends = bool((padded[:, 1:] >= padded[:, :-1]).all())
        if pads_only_ends or not encoder.mask_check:
            self._mask = padding

    def zeroed(self, layer: nn.Module, args: Any, output: torch.Tensor) -> torch.Tensor:
        if self._mask is None:
            return output
        return output.masked_fill(self._mask.ne(0)[..., None], 0)
