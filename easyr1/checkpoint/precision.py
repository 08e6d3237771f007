"""The dtype of each exported tensor."""

from collections import Counter

import torch

from easyr1.checkpoint.names import Layout, Names
from easyr1.checkpoint.weight import Weight
from easyr1.messages import UserError


def main_dtype(layout: Layout) -> torch.dtype:
    elements: Counter[torch.dtype] = Counter()
    for dtype, shape in layout.values():
        elements[dtype] += torch.Size(shape).numel()
    return elements.most_common(1)[0][0]


def cast_weights(
    weights: dict[str, Weight], names: Names, layout: Layout, dtype: torch.dtype | None
) -> dict[str, Weight]:
    """A tensor that the base model keeps wider than the rest, such as a router's bias, stays so."""
    main = main_dtype(layout)
    wider = {names.in_memory(name): kept for name, (kept, _) in layout.items() if kept.itemsize > main.itemsize}
    cast = {}
    for name, weight in weights.items():
        if weight.dtype.is_floating_point:
            weight = weight.to(wider.get(name, dtype or main))
        cast[name] = finite(name, weight) if isinstance(names.tensors[name], torch.nn.Parameter) else weight
    return cast


def finite(name: str, weight: Weight) -> Weight:
    """The same weight, which refuses to be read if it holds NaN or infinity."""

    def rows(start: int, stop: int) -> torch.Tensor:
        block = weight.rows(start, stop)
        if not block.isfinite().all():
            mend = "Try --dtype bf16, or" if weight.dtype == torch.float16 else "The run diverged:"
            raise UserError(f"{name} holds NaN or infinity. {mend} export an earlier checkpoint.")
        return block

    return Weight(weight.shape, weight.dtype, rows)
