"""Between a model's tensors on disk, or in an older transformers, and those it has in memory today.

They differ in names, and for mixtures of experts in shapes too. transformers' own rules are applied, lazily.
"""

import copy
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from easyr1.checkpoint.weight import Weight
from easyr1.messages import warn_once

Layout = dict[str, tuple[torch.dtype, tuple[int, ...]]]  # the tensors in a model's files
Tensors = dict[str, torch.Tensor]


class Names:
    def __init__(self, skeleton: Any) -> None:
        """`skeleton` is the model on the meta device."""
        self.skeleton = skeleton
        self.tensors: Tensors = skeleton.state_dict(keep_vars=True)
        first_names: dict[int, str] = {}
        owners = {name: first_names.setdefault(id(tensor), name) for name, tensor in self.tensors.items()}
        self.tied = {name: owner for name, owner in owners.items() if name != owner}  # second name: first name
        self._rules = get_model_conversion_mapping(skeleton, add_legacy=False)
        self._renamings = [rule for rule in self._rules if isinstance(rule, loading.WeightRenaming)]
        self._converters = [rule for rule in self._rules if isinstance(rule, loading.WeightConverter)]
        self._converted: dict[object, Tensors] = {}

    def in_memory(self, name: str) -> str:
        return self._match(name)[0]

    def to_memory(self, stored: dict[str, Weight]) -> dict[str, Weight]:
        """A name that the model does not have is kept as it is."""
        weights: dict[str, Weight] = {}
        for target, sources in self._groups(stored).items():
            first = next(iter(sources))
            if sources[first] is None:
                weights[target] = stored[first]
            else:
                weights |= self._lazily(
                    partial(self._convert, target, sources), {name: stored[name] for name in sources}
                )
        return weights

    def to_disk(self, weights: dict[str, Weight], layout: Layout) -> dict[str, Weight]:
        """Lay the weights out as `layout` does. What it lacks is laid out as `save_pretrained` would."""
        left, stored = dict(weights), {}
        # Only the rules that this layout needs are reversed, as in a model loaded from it.
        groups = self._groups(layout)
        self.skeleton._weight_conversions = [rule for rule in self._rules if rule.was_used()]
        for target, sources in groups.items():
            if target not in left:
                continue
            first, pattern = next(iter(sources.items()))
            if pattern is None:
                stored[first] = left.pop(target)
                continue
            empty = {name: torch.empty(layout[name][1], device="meta") for name in sources}
            members = {name: left.pop(name) for name in self._convert(target, sources, empty)}
            step, *more = self._converter(pattern).operations
            if not more and isinstance(step, loading.Transpose) and step.check_dims:
                stored |= self._lazily(partial(_as_published, first, step.dim0, step.dim1), members)
            else:
                stored |= self._lazily(self._revert, members)
        return stored | left

    def default_layout(self, stored: dict[str, Weight], dtype: torch.dtype) -> Layout:
        """What `save_pretrained` writes for this model in `dtype`."""
        self._groups(stored)  # marks the rules that it needs: a prefix is put back only if it was there
        self.skeleton._weight_conversions = [
            rule for rule in self._rules if rule.was_used() or not isinstance(rule, loading.PrefixChange)
        ]
        wide = self.skeleton._keep_in_fp32_modules_strict or ()
        empty = {}
        for name, tensor in self.tensors.items():
            narrowed = isinstance(tensor, torch.nn.Parameter) and not any(part in name for part in wide)
            empty[name] = torch.empty_like(tensor, dtype=dtype if narrowed else torch.float32)
        return {name: (each.dtype, tuple(each.shape)) for name, each in self._revert(empty).items()}

    def _match(self, name: str) -> tuple[str, str | None]:
        """The name in memory, and the pattern of the converter that applies, if one does."""
        rename, prefix = loading.rename_source_key, self.skeleton.base_model_prefix
        target, pattern = rename(name, self._renamings, self._converters, prefix, self.tensors)
        return (target, pattern) if target in self.tensors else (name, None)

    def _groups(self, names: Iterable[str]) -> dict[str, dict[str, str | None]]:
        """For each name in memory, the stored tensors that make it, each with its pattern."""
        groups: dict[str, dict[str, str | None]] = {}
        for name in sorted(names, key=loading.dot_natural_key):  # expert 2 comes before expert 10
            target, pattern = self._match(name)
            groups.setdefault(target, {})[name] = pattern
        return groups

    def _converter(self, pattern: str) -> Any:
        return next(rule for rule in self._converters if pattern in rule.source_patterns)

    def _convert(self, target: str, sources: dict[str, Any], tensors: Tensors) -> Tensors:
        converter = copy.deepcopy(self._converter(next(iter(sources.values()))))
        for name, pattern in sources.items():
            converter.add_tensor(target, name, pattern, tensors[name])
        converted = converter.convert(target, model=self.skeleton, config=self.skeleton.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}

    def _revert(self, tensors: Tensors) -> Tensors:
        return loading.revert_weight_conversion(self.skeleton, tensors)

    def _lazily(self, convert: Callable[[Tensors], Tensors], inputs: dict[str, Weight]) -> dict[str, Weight]:
        """A conversion needs its inputs whole. Only the latest one's outputs are kept."""

        def rows(name: str, start: int, stop: int) -> torch.Tensor:
            if convert not in self._converted:
                self._converted = {}
                self._converted = {convert: convert({name: weight.whole() for name, weight in inputs.items()})}
            return self._converted[convert][name][start:stop]

        # `convert` may be one bound method for many groups, so each call gets an identity of its own.
        convert = partial(convert)
        outputs = convert({name: weight.meta() for name, weight in inputs.items()})
        return {name: Weight(tuple(out.shape), out.dtype, partial(rows, name)) for name, out in outputs.items()}


def _as_published(name: str, first: int, second: int, tensors: Tensors) -> Tensors:
    """Qwen3-VL's fused experts are published transposed. transformers takes either way, going by the shape, and saves
    them untransposed. vLLM takes only the published way."""
    (tensor,) = tensors.values()
    if tensor.shape[first] != tensor.shape[second]:
        return {name: tensor.transpose(first, second)}
    warn_once(
        "This model's experts are square, so transformers and vLLM read them in opposite ways. "
        "The export is for transformers."
    )
    return {name: tensor}
