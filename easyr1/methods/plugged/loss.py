"""The actor's loss, as a plugin changes it. It runs on the workers."""

from collections.abc import Callable, Iterable
from dataclasses import fields

import numpy as np
import torch
from torch import Tensor

from easyr1.algorithms.losses import LossInputs, TokenLoss, checked_loss
from easyr1.api import PolicyLossInputs
from easyr1.api.hosted import HostedPlugin
from easyr1.config.schema import Config
from easyr1.learner.loss import LossAndMetrics, MicroBatch
from easyr1.methods.shared.policy_loss import PolicyLoss
from easyr1.plugins import Script
from easyr1.records import Branch, MiniBatch, Prompt, TokenScores, Trunk, branches_of

Twins = dict[Branch, tuple[Branch, str]]  # a response under a view -> that response, and the view's name


def under_views(branches: Iterable[Branch]) -> tuple[list[Trunk], Twins]:
    """The same responses under each of their views. Those of a group share a view's prompt, as they do their own."""
    trunks: dict[tuple[Prompt, str], Trunk] = {}
    twins: Twins = {}
    for branch in branches:
        for name, prompt in branch.view_prompts.items():
            twin = Branch(branch.ids, branch.engine_log_probs)
            trunks.setdefault((prompt, name), Trunk(prompt, [])).branches.append(twin)
            twins[twin] = branch, name
    return list(trunks.values()), twins


class PluginLoss(PolicyLoss):
    """`PolicyLoss`, whose surrogate passes through the plugin's `loss`.

    A response and its views are in different packs, so a gradient reaches a view in two parts, by the chain rule:

    1. The response's pack takes the view's log-probs as inputs, and notes the loss's derivative with respect to them.
    2. The view's pack runs afterwards. Its loss is that derivative times its log-probs.
    """

    def __init__(self, config: Config, script: Script) -> None:
        super().__init__(config)
        self.script = script
        self.differentiates_entropy = True  # or an entropy bonus would do nothing, without a word

    @property
    def vanishes_without_advantage(self) -> bool:
        return False

    def set_up(self) -> None:
        super().set_up()
        self.hosted = HostedPlugin(self.config, self.script)

    def begin_update(
        self, mini_batch: MiniBatch, score: Callable[[list[Trunk]], list[TokenScores[np.ndarray]]]
    ) -> list[Trunk] | None:
        self.step, state = mini_batch.context
        self.hosted.call("load_state_dict", state)
        self.twins: Twins = {}
        self.present: dict[tuple[Branch, str], np.ndarray] = {}  # the views' log-probs under the present weights
        self.derivatives: dict[tuple[Branch, str], Tensor] = {}
        if not self.hosted.instance.views_have_gradient:
            return None
        trunks, self.twins = under_views(branches_of(mini_batch.trunks))
        for twin, scores in zip(branches_of(trunks), score(trunks), strict=True):
            self.present[self.twins[twin]] = scores.log_probs
        return trunks

    def __call__(self, outputs: TokenScores[Tensor], micro_batch: MicroBatch) -> LossAndMetrics:
        branches = micro_batch.branches
        if branches[0] in self.twins:
            derivative = torch.cat([self.derivatives.pop(self.twins[twin]) for twin in branches])
            return (derivative * outputs.log_probs).sum(), {}
        self.views = {name: self._view_log_probs(micro_batch, name) for name in branches[0].view_prompts}
        loss, metrics = super().__call__(outputs, micro_batch)
        if self.twins:
            wrt = list(self.views.values())
            derivatives = torch.autograd.grad(loss, wrt, retain_graph=True, materialize_grads=True)
            for name, derivative in zip(self.views, derivatives, strict=True):
                parts = derivative.split(micro_batch.lengths.tolist())
                self.derivatives |= {(branch, name): part for branch, part in zip(branches, parts, strict=True)}
        return loss, metrics

    def _view_log_probs(self, micro_batch: MicroBatch, name: str) -> Tensor:
        if self.twins:
            return micro_batch.per_token(lambda branch: self.present[branch, name]).requires_grad_()
        return micro_batch.per_token(lambda branch: branch.view_log_probs[name])

    def adjusted(
        self, token_losses: Tensor, inputs: LossInputs, outputs: TokenScores[Tensor], micro_batch: MicroBatch
    ) -> TokenLoss:
        def value(name: str) -> Tensor:
            return micro_batch.per_token(lambda branch: branch.values_for_loss[name])

        wider = PolicyLossInputs(
            **{each.name: getattr(inputs, each.name) for each in fields(inputs)},
            policy_loss=token_losses,
            entropy=outputs.entropy,
            views=dict(self.views),
            values={name: value(name) for name in micro_batch.branches[0].values_for_loss},
        )
        return checked_loss(self.hosted.call("loss", wider, self.step), f"{self.hosted.name}: `loss`", inputs)
