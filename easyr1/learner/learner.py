"""One rank's actor, reference and optimizer."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from easyr1.config.schema import Config
from easyr1.learner import lora
from easyr1.learner.flops import FlopCounter
from easyr1.learner.loading import load_policy
from easyr1.learner.objective import Objective, Totals
from easyr1.learner.optimizer import Optimizer
from easyr1.learner.packing import Budget, Pack, filler_pack, plan_packs
from easyr1.learner.policy import Policy
from easyr1.learner.ranks import Ranks
from easyr1.learner.sharding import GradientSync, reshard
from easyr1.learner.weights import Weights
from easyr1.models.adapter import tower_parameters
from easyr1.models.attention import check_kernel
from easyr1.models.head import ChunkedHead, Distribution, Head, HeadInput
from easyr1.models.prompt_format import PromptFormat
from easyr1.models.source import DTYPES
from easyr1.plugins import Plugin
from easyr1.records import Branch, Trunk

Trained = Literal["actor", "critic"]
Role = Literal["actor", "critic", "reference"]
# [trunk][branch]: the fields of `TokenScores` as [tokens, 4], or values as [tokens, 1]
BranchScores = list[list[np.ndarray]]

_CPU = torch.device("cpu")


@dataclass
class UpdateResult:
    metrics: dict[str, float]  # this rank's part of each mean
    grad_norm: float  # if it is not finite, the weights were left alone
    scores: BranchScores  # before the update
    packed_tokens: int
    flops: float


class Learner:
    predicts_values = False

    def __init__(
        self, config: Config, prompt_format: PromptFormat, ranks: Ranks, loss_plugin: Plugin | None = None
    ) -> None:
        self.config, self.ranks = config, ranks
        actor, rollout, algorithm = config.worker.actor, config.worker.rollout, config.algorithm
        self.actor = load_policy(config, prompt_format, ranks, trainable=True, values=self.predicts_values)
        if self.actor.tower:
            check_kernel(ranks.device, DTYPES[actor.fsdp.mp_param_dtype or "fp32"], self.actor.tower.adapter.head_dim)
        self.weights = Weights(self.actor, actor.model.lora)
        self.optimizer = Optimizer(self.weights.trainable, actor.optim)
        self.objective: Callable[[Pack, Tensor, Totals], tuple[Tensor, dict[str, Tensor]]] = Objective(
            config, loss_plugin
        )
        self.gradient_sync = GradientSync(self.actor, actor.fsdp)
        self.count_flops = FlopCounter(self.actor)
        banned = torch.tensor(prompt_format.banned_ids, dtype=torch.long, device=ranks.device)
        self.head: Head = ChunkedHead(
            Distribution(rollout.temperature or 1.0, banned, rollout.top_k, rollout.top_p),
            entropy_gradient=bool(algorithm.entropy_coef),
            compile=actor.use_torch_compile and ranks.device.type != "cpu",
        )
        self.needs_full_kl = config.uses_kl and algorithm.kl_penalty == "full"
        self.reference: Policy | None = None  # with LoRA, the actor serves
        if config.uses_kl and not actor.model.lora.rank and not config.trainer.val_only:
            self.reference = load_policy(config, prompt_format, ranks, trainable=False)
            self.share_frozen_features()
            self._place(self.reference, _CPU)

    def share_frozen_features(self) -> None:
        """The reference uses the actor's cached features for as long as their towers are the same."""
        ours = self.actor.tower
        if ours and ours.cache and self.reference and (theirs := self.reference.tower) and theirs.cache:
            pairs = zip(*(tower_parameters(each.model).values() for each in (self.actor, self.reference)), strict=True)
            same = all(a.dtype == b.dtype and torch.equal(a, b.to(a.device)) for a, b in pairs)
            theirs.cache = ours.cache if same else type(ours.cache)(ours.cache.capacity_bytes)

    @torch.no_grad()
    def evaluate(self, trunks: list[Trunk], role: Role) -> BranchScores:
        with_kl = role == "actor" and self.needs_full_kl and not self.config.algorithm.use_kl_loss
        scores: dict[Branch, Tensor] = {}
        with self._on_device(reference=role == "reference" or with_kl):
            for pack, _ in self._packs(trunks, training=False):
                if role == "reference":
                    result = self._run_reference(pack, self.head)
                else:
                    result = self.actor(pack, self.head, self._run_reference(pack, None) if with_kl else None)
                scores |= _by_branch(pack, result)
        return _in_order(trunks, scores)

    def update(self, trunks: list[Trunk], totals: Totals, lr: float) -> UpdateResult:
        """One optimizer step. Every rank calls it, with its part of the mini-batch, which may be empty."""
        result = self.accumulate_gradients(trunks, totals)
        if math.isfinite(result.grad_norm):
            # Only now, when the activations are gone. State that was restored beside offloaded weights needs it too.
            self.optimizer.move(self.weights.shard_device)
            self.optimizer.step(lr)
            if self.config.worker.actor.offload.offload_optimizer:
                self.optimizer.move(_CPU)
        self.optimizer.zero_grad()
        return result

    def accumulate_gradients(self, trunks: list[Trunk], totals: Totals) -> UpdateResult:
        """Leaves the mini-batch's clipped gradient on the weights."""
        actor = self.config.worker.actor
        with_kl = self.needs_full_kl and self.config.algorithm.use_kl_loss
        # In fp16, a mean over many tokens would underflow in the backward pass.
        loss_scale = max(1.0, totals.tokens / 64) if actor.fsdp.mp_param_dtype == "fp16" else 1.0
        sums: dict[str, Any] = defaultdict(float)
        scores: dict[Branch, Tensor] = {}
        packs = self._packs(trunks, training=True)
        with self._on_device(reference=with_kl):
            for index, (pack, is_real) in enumerate(packs):
                self.gradient_sync.before_backward(last=index == len(packs) - 1)
                result = self.actor(pack, self.head, self._run_reference(pack, None) if with_kl else None)
                loss, metrics = result.sum() * 0, dict[str, Tensor]()
                if is_real:
                    loss, metrics = self.objective(pack, result, totals)
                (loss * (loss_scale * self.ranks.size)).backward()  # FSDP averages over ranks, and we need the sum
                scores |= _by_branch(pack, result.detach())
                for name, value in metrics.items():
                    sums[name] += value
        real = [pack for pack, is_real in packs if is_real]
        return UpdateResult(
            grad_norm=self.optimizer.clip(actor.max_grad_norm, loss_scale, self.ranks.device),
            metrics={name: float(value) for name, value in sums.items()},
            scores=_in_order(trunks, scores),
            packed_tokens=sum(self._tokens_run(trunk) for pack in real for trunk in pack.trunks),
            flops=sum(map(self.count_flops, real)),
        )

    def offload(self) -> None:
        """Make room for the engine."""
        self._place(self.actor, _CPU)

    def _packs(self, trunks: list[Trunk], training: bool) -> list[tuple[Pack, bool]]:
        """Each with whether it is real. All ranks get the same number."""
        packs = plan_packs(trunks, Budget.of(self.config, training), padded=self.actor.tower is None)
        fillers = self.ranks.maximum(max(len(packs), 1)) - len(packs)
        return [(pack, True) for pack in packs] + [(filler_pack(), False)] * fillers

    def _tokens_run(self, trunk: Trunk) -> int:
        return trunk.tokens if self.actor.tower else trunk.unshared_tokens

    @torch.no_grad()
    def _run_reference(self, pack: Pack, head: Head | None) -> Any:
        with nullcontext() if self.reference else lora.without_adapters(self.actor):
            result = (self.reference or self.actor)(pack, head)
        return result if head else HeadInput(*result)

    @contextmanager
    def _on_device(self, reference: bool) -> Iterator[None]:
        policies = [self.actor, *([self.reference] if reference and self.reference else [])]
        for policy in policies:
            self._place(policy, self.ranks.device)
        yield
        for policy in policies:
            reshard(policy)
        for policy in policies[1:]:
            self._place(policy, _CPU)

    def _place(self, policy: Policy, device: torch.device) -> None:
        settings = self.config.worker.actor if policy is self.actor else self.config.worker.ref
        moves = settings.offload.offload_params and not settings.fsdp.enable_cpu_offload
        if moves and self.ranks.device.type != "cpu" and next(policy.parameters()).device.type != device.type:
            policy.to(device)


def _by_branch(pack: Pack, scores: Tensor) -> dict[Branch, Tensor]:
    return dict(zip(pack.branches, scores.split([len(branch.ids) for branch in pack.branches]), strict=True))


def _in_order(trunks: list[Trunk], scores: dict[Branch, Tensor]) -> BranchScores:
    """One copy to the host for the whole phase."""
    if not trunks:
        return []
    branches = [branch for trunk in trunks for branch in trunk.branches]
    flat = torch.cat([scores[branch] for branch in branches]).cpu().numpy()
    parts = iter(np.split(flat, np.cumsum([len(branch.ids) for branch in branches])[:-1]))
    return [[next(parts) for _ in trunk.branches] for trunk in trunks]
