"""How a stack of transformer layers runs in the learner: which are checkpointed, and whether they are compiled."""

import logging
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from easyr1.messages import warn_fallback
from easyr1.models.compiling import BUILD_ERRORS, mark_tokens, run_compiled
from easyr1.models.ulysses import UlyssesLayout
from easyr1.models.varlen import Varlen

logging.getLogger("torch._higher_order_ops.wrap").setLevel(logging.ERROR)  # it warns of every selective checkpoint


class LayerStack:
    """It takes over each layer's `forward`, so FSDP's hooks stay outside the checkpoint and outside the graph.

    The layers stay in evaluation mode, so dropout is off.
    """

    def __init__(self, layers: Iterable[nn.Module], falls_back: bool = True) -> None:
        """With `falls_back`, a graph that cannot be built gets a warning, and the layers run eagerly from then on."""
        self.layers, self.falls_back = list(layers), falls_back
        self.checkpointed = 0  # the first so many. They run backward last, when the others' activations are gone.
        self.compiled = False
        for index, layer in enumerate(self.layers):
            layer.forward = partial(self._forward, index)

    def _forward(self, index: int, /, *args: Any, **kwargs: Any) -> Any:
        layer, training = self.layers[index], torch.is_grad_enabled()
        eager = _checkpointed if training and index < self.checkpointed else _plain
        # An engine that runs the learner's own model brings other layouts, which hold its cache.
        if self.compiled and (layout := _varlen_in(args, kwargs)):
            function = _keeping_products if training and eager is _plain else eager
            try:
                return run_compiled(function, layer, *_for_any_length(args, kwargs, layout))
            except BUILD_ERRORS as error:
                if not self.falls_back:
                    raise
                # Eager layers make the same collectives in the same order, so one rank may fall back alone.
                warn_fallback("compiled layers", error)
                self.compiled = False
        return eager(layer, args, kwargs)


def _plain(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return type(layer).forward(layer, *args, **kwargs)


def _checkpointed(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Keeps the layer's input, and computes the rest again in the backward pass."""
    return checkpoint(partial(type(layer).forward, layer, **kwargs), *args, use_reentrant=False)


def _keeping_products(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Keeps what products, attention and exchanges return, and no more.

    Norms and activations are computed again inside the backward pass's fused kernels, which read their inputs anyway.
    """
    forward = partial(type(layer).forward, layer, **kwargs)
    return checkpoint(forward, *args, use_reentrant=False, context_fn=_keep_products)


def _keep_products() -> Any:
    return create_selective_checkpoint_contexts(_policy)


def _policy(_context: Any, op: Any, *args: Any, **_: Any) -> CheckpointPolicy:
    aten, ours = torch.ops.aten, torch.ops.easyr1
    if op in (aten.mm.default, aten.addmm.default):
        inputs, outputs = args[-1].shape
        keep = outputs < 8 * inputs  # LoRA's second product is large to keep, and cheap to make again
    else:
        keep = op in (aten.bmm.default, aten._grouped_mm.default, ours.attention.default, ours.all_to_all.default)
    return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE


_keep_products.cache_hash = "products"  # type: ignore[attr-defined]  # without one, torch caches no such graph


def _varlen_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Varlen | None:
    layouts = (each.whole if isinstance(each, UlyssesLayout) else each for each in (*args, *kwargs.values()))
    return next((each for each in layouts if isinstance(each, Varlen)), None)


def _for_any_length(
    args: tuple[Any, ...], kwargs: dict[str, Any], layout: Varlen
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A layer's arguments, marked so that one graph serves every layer and every pack."""
    hidden, *rest = args
    if hidden.requires_grad != torch.is_grad_enabled():  # as in LoRA's first layer
        hidden = hidden.detach().requires_grad_(torch.is_grad_enabled())
    tensors = [each for each in tree_leaves((hidden, rest, kwargs)) if isinstance(each, Tensor)]
    mark_tokens((each for each in tensors if each.is_floating_point()), dim=-2)  # states, and rotary angles
    mark_tokens((each for each in tensors if not each.is_floating_point()), dim=-1)  # positions
    mark_tokens(layout.tensors, dim=-1)
    return (hidden, *rest), kwargs
