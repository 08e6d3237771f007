"""The driver's side of a step with a plugin. `training/rollout/` calls its `rollout` and `row_weight`."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from easyr1.api import Response, View
from easyr1.api.hosted import KEY, HostedPlugin
from easyr1.checkpoint.state import MethodState
from easyr1.cluster.workers import Workers
from easyr1.config.schema import Config
from easyr1.config.sets import sets_of
from easyr1.data.views import view_prompt
from easyr1.learner.loss import Losses
from easyr1.messages import UserError
from easyr1.methods.batch import Batch, has_advantage, select_branches
from easyr1.methods.plugged.loss import PluginLoss, under_views
from easyr1.methods.shared.policy_gradient import CriticFreeMethod
from easyr1.methods.shared.policy_loss import PolicyLoss
from easyr1.models.prompt_format import PromptFormat, UnusablePrompt
from easyr1.plugins import Script
from easyr1.records import Branch, Episode, Group, Metrics, MiniBatch, Trunk, branches_of
from easyr1.tracking.stopwatch import Stopwatch


class PluggedGrpo(CriticFreeMethod):
    """advantages -> `select` -> the reference -> `views` -> old log-probs -> `advantages` -> the update, with `loss`.

    So a response that is not selected costs no pass.
    """

    plugin: HostedPlugin

    def __init__(self, config: Config, prompt_format: PromptFormat) -> None:
        super().__init__(config, prompt_format)
        assert config.algorithm.plugin
        self.format, self.script = prompt_format, Script.read(config.algorithm.plugin, KEY)
        self.plugin = HostedPlugin(config, self.script)
        _require_compatible(config, self.plugin)
        self.policy_loss = PluginLoss(config, self.script) if "loss" in self.plugin.hooks else PolicyLoss(config)
        self.losses = Losses(actor=self.policy_loss)

    def start(self, workers: Workers, total_steps: int, watch: Stopwatch) -> None:
        super().start(workers, total_steps, watch)
        self.plugin = HostedPlugin(self.config, self.script, total_steps)  # afresh, like the estimator
        self._has_restored_state = False

    def prepare(self, batch: Batch) -> Metrics:
        stages, hooks = self.stages, self.plugin.hooks
        if stages.kl_in_reward:  # the advantages of all responses depend on it
            stages.compute_kl_inputs(batch)
        metrics = stages.assign_advantages(batch, self.estimator)
        groups = [[_as_response(batch, group, episode) for episode in group.episodes] for group in batch.groups]
        branch_of = dict(zip((response for group in groups for response in group), batch.branches, strict=True))

        order = self._select(batch, groups, branch_of) if "select" in hooks else batch.branches
        chosen = set(order)
        trunks = select_branches(batch.trunks, chosen.__contains__)
        if not stages.kl_in_reward and trunks:
            stages.compute_kl_inputs(batch, trunks)
        if "views" in hooks:
            metrics |= self._score_views(batch, chosen)
        if "select" in hooks or "advantages" in hooks:
            # If nothing is selected, the gap guard still needs some.
            stages.compute_old_log_probs(batch, trunks or batch.trunks[:1])
        if "advantages" in hooks:
            self._change_advantages(batch, groups, branch_of, chosen)
        metrics |= self._pass_values_on({response: own for response, own in branch_of.items() if own in chosen})

        skips = self.policy_loss.vanishes_without_advantage
        mini_batches = (
            self._in_order(batch, order, skips) if "select" in hooks else stages.plan_mini_batches(batch, skips)
        )
        context = (self.plugin.step(batch.step, "loss"), self.plugin.state()) if "loss" in hooks else None
        batch.actor_mini_batches = [replace(mini_batch, context=context) for mini_batch in mini_batches]
        return metrics | ({"plugin/selected_responses": len(order)} if "select" in hooks else {})

    def _select(self, batch: Batch, groups: list[list[Response]], branch_of: dict[Response, Branch]) -> list[Branch]:
        with self.watch("plugin"):
            result = self.plugin.call(
                "select", [list(group) for group in groups], self.plugin.step(batch.step, "select")
            )
        order = [branch_of[response] for response in self.plugin.responses("select", result, branch_of)]
        self._take_advantages("select", batch, branch_of)
        return [branch for branch in order if not (self.config.algorithm.mask_truncated and branch.is_truncated)]

    def _score_views(self, batch: Batch, chosen: set[Branch]) -> Metrics:
        """Give each chosen response its group's views, and its log-probs under each. That takes one pass."""
        names = None
        with self.watch("plugin"):
            for index, (group, trunks) in enumerate(zip(batch.groups, batch.trunks_by_group, strict=True)):
                if branches := [branch for branch in branches_of(trunks) if branch in chosen]:
                    self._add_views(group, branches, batch.step, index)
                    names = names or {*branches[0].view_prompts}
                    if not names or names != {*branches[0].view_prompts}:
                        raise self.plugin.error("views", "must return the same names, one or more, for every prompt")
        trunks, twins = under_views(branch for branch in batch.branches if branch in chosen)
        # With a gradient, the update computes them itself.
        if trunks and ("advantages" in self.plugin.hooks or not self.plugin.instance.views_have_gradient):
            with self.watch("views"):
                for twin, scores in zip(
                    branches_of(trunks), self.workers.compute_log_probs(trunks, "actor"), strict=True
                ):
                    branch, name = twins[twin]
                    branch.view_log_probs[name] = scores.log_probs
        return {
            "plugin/view_tokens": sum(trunk.tokens for trunk in trunks),
            "plugin/view_tokens_unshared": sum(trunk.unshared_tokens for trunk in trunks),
        }

    def _add_views(self, group: Group, branches: list[Branch], step: int, index: int) -> None:
        plugin, data, task = self.plugin, self.config.data, group.task
        views = plugin.call("views", _view_of(group, group.episodes[0]), plugin.step(step, "views", index))
        if not isinstance(views, dict) or not all(isinstance(view, View) for view in views.values()):
            raise plugin.error("views", f"must return a dict of views by name, but gave {views!r:.80}")
        try:
            prompts = {
                name: view_prompt(view, self.format, self.workers.executor.store) for name, view in views.items()
            }
        except UnusablePrompt as error:
            raise plugin.error("views", f"gave a view of {task.location} that cannot be used: {error}") from None
        room = data.max_prompt_length + data.max_response_length - max(len(branch.ids) for branch in branches)
        for name, prompt in prompts.items():
            if len(prompt.ids) > room:
                problem = f"gave {task.location} a view {name!r} of {len(prompt.ids)} tokens"
                raise plugin.error("views", f"{problem}. Raise data.max_prompt_length")
            group.other_prompts[f"view {name}"] = prompt
        for branch in branches:
            branch.view_prompts = prompts

    def _change_advantages(
        self, batch: Batch, groups: list[list[Response]], branch_of: dict[Response, Branch], chosen: set[Branch]
    ) -> None:
        selected = [[response for response in group if branch_of[response] in chosen] for group in groups]
        for response in (response for group in selected for response in group):
            branch = branch_of[response]
            response.old_log_probs, response.entropy = np.array(branch.old_log_probs), np.array(branch.entropy)
            response.views = {name: log_probs.copy() for name, log_probs in branch.view_log_probs.items()}
        with self.watch("plugin"):
            result = self.plugin.call(
                "advantages", list(filter(None, selected)), self.plugin.step(batch.step, "advantages")
            )
        if result is not None:
            raise self.plugin.error("advantages", "returned something. Assign to `response.advantages` instead")
        self._take_advantages("advantages", batch, branch_of)

    def _take_advantages(self, hook: str, batch: Batch, branch_of: dict[Response, Branch]) -> None:
        for (response, branch), episode in zip(branch_of.items(), batch.episodes, strict=True):
            if response.scores != episode.scores:
                raise self.plugin.error(hook, "changed a score, from which nothing follows now. Change the advantages")
            branch.advantages = self.plugin.per_token(hook, "the advantages", response.advantages, len(branch.ids))
            response.advantages, episode.advantage = branch.advantages.copy(), float(branch.advantages.mean())

    def _pass_values_on(self, branch_of: dict[Response, Branch]) -> Metrics:
        """Give every branch all of the values that any response has, for the loss. Returns their means."""
        hook = "advantages" if "advantages" in self.plugin.hooks else "select"
        names = list(dict.fromkeys(name for response in branch_of for name in response.values))
        for response, branch in branch_of.items():
            branch.values_for_loss = {
                name: self.plugin.per_token(hook, f"values[{name!r}]", response.values.get(name, 0), len(branch.ids))
                for name in names
            }
        return {
            f"plugin/{name}": float(np.mean([np.mean(each.values[name]) for each in branch_of if name in each.values]))
            for name in names
        }

    def _in_order(self, batch: Batch, order: list[Branch], skip_zero_advantage: bool) -> list[MiniBatch]:
        """Cut the selection into as many mini-batches as the step has without it. Each use of a response is a copy."""
        prompt_of = {branch: trunk.prompt for trunk in batch.trunks for branch in trunk.branches}
        count = batch.count_updates(self.config.worker.actor.global_batch_size)
        mini_batches = []
        for indices in filter(len, np.array_split(range(len(order)), count)):
            trunks: dict[object, Trunk] = {}
            for branch in (order[index] for index in indices):
                trunks.setdefault(prompt_of[branch], Trunk(prompt_of[branch], [])).branches.append(replace(branch))
            whole = MiniBatch.of(list(trunks.values()))
            mini_batches.append(
                replace(whole, trunks=select_branches(whole.trunks, has_advantage)) if skip_zero_advantage else whole
            )
        return mini_batches if any(mini_batch.trunks for mini_batch in mini_batches) else []

    def state_dict(self) -> MethodState:
        state = super().state_dict()
        state["estimator"] |= {"plugin": {self.script.name: self.plugin.state()}}
        return state

    def load_state_dict(self, state: MethodState) -> None:
        super().load_state_dict(state)
        if own := state["estimator"].get("plugin", {}).get(self.script.name):  # another plugin's is of no use
            self.plugin.call("load_state_dict", own)
        self._has_restored_state = own is not None

    def read_files(self, checkpoint: Path) -> dict[str, bool]:
        return {"the plugin's state": self._has_restored_state} if self.plugin.keeps_state else {}


def _view_of(group: Group, episode: Episode) -> View:
    return View(group.task, episode.altered_messages or group.task.messages, episode.turns[0].prompt.media)


def _as_response(batch: Batch, group: Group, episode: Episode) -> Response:
    """With copies of everything, so that a plugin changes only what is read back."""
    [turn] = episode.turns
    return Response(
        _view_of(group, episode),
        turn.text,
        turn.ids.copy(),
        turn.finish_reason == "length",
        dict(episode.scores),
        episode.forced_tokens,
        dict(episode.values),
        np.array(batch.branch_of[turn].advantages),
    )


def _require_compatible(config: Config, plugin: HostedPlugin) -> None:
    """Refuse the settings that the plugin's own way to draw or generate cannot work with."""
    algorithm, generates = config.algorithm, "rollout" in plugin.hooks
    runs_ahead = not config.worker.hybrid_engine and config.synchronizer.max_staleness > 0
    normalizes = any(own.reward.normalize for own in sets_of(config, "train_files"))
    for key, clashes, reason in (
        ("algorithm.partial_rollout.enable", generates and algorithm.partial_rollout.enable, "it cannot be paused"),
        ("algorithm.adv_estimator", generates and algorithm.adv_estimator == "remax", "it has no greedy response"),
        ("algorithm.old_log_probs", generates and algorithm.old_log_probs == "engine", "it may change a prompt"),
        ("worker.reward.normalize", generates and normalizes, "it may change the scores"),
    ):
        if clashes:
            raise UserError(f"{key} does not work with the `rollout` of {plugin.name}, since {reason}. Unset it.")
    if runs_ahead and plugin.keeps_state and (generates or "row_weight" in plugin.hooks):
        raise UserError(
            f"synchronizer.sync_offset and sync_interval let generation run ahead, so {plugin.name} would read its "
            "state at an arbitrary moment. Unset them."
        )
