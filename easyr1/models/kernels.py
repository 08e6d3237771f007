"""The variable-length attention kernels of a GPU: FlashAttention 2, 3 and 4, and the one inside torch.

Each is called as a separate forward and backward function, so that `varlen.py` can wrap any of them in one custom op.
Queries, keys and values are [tokens, heads, dim]. A causal mask is aligned bottom-right.
"""

import importlib
from collections.abc import Sequence
from importlib import metadata
from typing import Any, NamedTuple

import torch
from torch import Tensor

SDPA = "SDPA"  # no such kernel: one call of torch's dense attention per sequence
TORCH = "torch's FlashAttention 2"
WIDEST_HEAD = 256  # FlashAttention takes no wider one


class Sequences(NamedTuple):
    """The `cu_seqlens` and `max_seqlen` of the queries and of the keys, under FlashAttention's argument names."""

    cu_seqlens_q: Tensor  # int32 [sequences + 1]: where each sequence starts, and then the total length
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int


class Mask(NamedTuple):
    """Which keys of its sequence a query sees. The queries are the last of the keys."""

    causal: bool = True
    window: int = 0  # how far back it sees, counting itself. 0 is no limit. Keys after it are never cut.
    opens_blocks: bool = False  # the tokens of an image also see the later ones of that image. No kernel reads this.

    @property
    def window_sizes(self) -> dict[str, int]:
        """The window as FlashAttention's keyword arguments. With none, each library's own default applies."""
        return {"window_size_left": self.window - 1} if self.window else {}


CAUSAL = Mask()


class Kernel:
    """One library's variable-length attention. `module` is imported only when the kernel is first used."""

    distribution = module = "torch"
    generations: Sequence[int] = range(8, 100)  # major compute capabilities: 8 is Ampere, 9 Hopper, 10 Blackwell

    def forward(self, qkv: Sequence[Tensor], sequences: Sequences, scale: float, mask: Mask) -> Sequence[Tensor]:
        """The output, and each query's log-sum-exp as float32 [heads, tokens]."""
        raise NotImplementedError

    def backward(
        self, upstream: Tensor, saved: Sequence[Tensor], sequences: Sequences, scale: float, mask: Mask
    ) -> Sequence[Tensor]:
        """The gradients of query, key and value. `saved` is those three, and the two results of `forward`."""
        raise NotImplementedError

    @property
    def library(self) -> Any:
        return importlib.import_module(self.module)

    def is_installed(self) -> bool:
        """Whether its distribution is. Nothing is imported, so a broken one fails only in its start-up check.

        Looking for `module` would not do: flash-attn 2.8.3 holds an early `flash_attn.cute`, whose import may raise.
        """
        return any(metadata.distributions(name=self.distribution))


class TorchKernel(Kernel):
    """The copy of FlashAttention 2 that is built into torch."""

    def forward(self, qkv: Sequence[Tensor], sequences: Sequences, scale: float, mask: Mask) -> Sequence[Tensor]:
        options = {"scale": scale, **mask.window_sizes}
        return torch.ops.aten._flash_attention_forward(*qkv, *sequences, 0.0, mask.causal, False, **options)[:2]

    def backward(
        self, upstream: Tensor, saved: Sequence[Tensor], sequences: Sequences, scale: float, mask: Mask
    ) -> Sequence[Tensor]:
        no_dropout = upstream.new_empty(2, dtype=torch.uint64), upstream.new_empty(0)  # the generator's state
        return torch.ops.aten._flash_attention_backward(
            upstream, *saved, *sequences, 0.0, mask.causal, *no_dropout, scale=scale, **mask.window_sizes
        )


class FlashAttention2(Kernel):
    distribution, module = "flash-attn", "flash_attn.flash_attn_interface"

    def forward(self, qkv: Sequence[Tensor], sequences: Sequences, scale: float, mask: Mask) -> Sequence[Tensor]:
        return self.library._flash_attn_varlen_forward(*qkv, *sequences, 0.0, scale, mask.causal, **mask.window_sizes)[
            :2
        ]

    def backward(
        self, upstream: Tensor, saved: Sequence[Tensor], sequences: Sequences, scale: float, mask: Mask
    ) -> Sequence[Tensor]:
        gradients = [tensor.new_empty(tensor.shape) for tensor in saved[:3]]
        options = {"window_size_left": -1, "window_size_right": -1, "softcap": 0.0, "alibi_slopes": None}
        options |= mask.window_sizes
        self.library._flash_attn_varlen_backward(
            upstream, *saved, *gradients, *sequences, 0.0, scale, mask.causal, **options, deterministic=False
        )
        return gradients


class FlashAttention3(Kernel):
    distribution, module = "flash-attn-3", "flash_attn_interface"
    generations = (9,)

    def forward(self, qkv: Sequence[Tensor], sequences: Sequences, scale: float, mask: Mask) -> Sequence[Tensor]:
        options = {"softmax_scale": scale, "causal": mask.causal, **mask.window_sizes}
        return self.library._flash_attn_forward(*qkv, **sequences._asdict(), **options)[:2]

    def backward(
        self, upstream: Tensor, saved: Sequence[Tensor], sequences: Sequences, scale: float, mask: Mask
    ) -> Sequence[Tensor]:
        dq, dk, dv = (tensor.new_empty(tensor.shape) for tensor in saved[:3])
        options = {"softmax_scale": scale, "is_causal": mask.causal, **mask.window_sizes}
        self.library._flash_attn_backward(upstream, *saved, **sequences._asdict(), dq=dq, dk=dk, dv=dv, **options)
        return dq, dk, dv


class FlashAttention4(Kernel):
    """FlashAttention 4, called directly.

    torch's `activate_flash_attention_impl` expects fewer results than the package returns.
    """

    distribution, module = "flash-attn-4", "flash_attn.cute.interface"
    generations = (9, 10)

    def forward(self, qkv: Sequence[Tensor], sequences: Sequences, scale: float, mask: Mask) -> Sequence[Tensor]:
        options = {"softmax_scale": scale, "causal": mask.causal, "return_lse": True, **mask.window_sizes}
        return self.library._flash_attn_fwd(*qkv, **sequences._asdict(), **options)[:2]

    def backward(
        self, upstream: Tensor, saved: Sequence[Tensor], sequences: Sequences, scale: float, mask: Mask
    ) -> Sequence[Tensor]:
        *qkv, output, log_sum_exp = saved
        options = {"softmax_scale": scale, "causal": mask.causal, **mask.window_sizes}
        return self.library._flash_attn_bwd(*qkv, output, upstream, log_sum_exp, **sequences._asdict(), **options)[:3]


KERNELS: dict[str, Kernel] = {  # in the order of preference
    "FlashAttention 3": FlashAttention3(),
    "FlashAttention 4": FlashAttention4(),
    "FlashAttention 2": FlashAttention2(),
    TORCH: TorchKernel(),
}


def suitable_kernels(device: torch.device, dtype: torch.dtype) -> list[str]:
    """The names of the kernels that are installed and made for this card and dtype, in the order of preference."""
    if device.type != "cuda" or dtype == torch.float32:
        return []
    generation, _ = torch.cuda.get_device_capability(device)
    return [name for name, kernel in KERNELS.items() if generation in kernel.generations and kernel.is_installed()]


def built_in_kernel(device: torch.device, dtype: torch.dtype) -> str:
    """The name of the best kernel that needs no other package."""
    return TORCH if TORCH in suitable_kernels(device, dtype) else SDPA
