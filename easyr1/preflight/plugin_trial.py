"""Calling a run's plugin, estimator and loss once, on a real row. The responses and their log-probs are made up."""

from collections.abc import Iterator
from contextlib import closing
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from easyr1.config.schema import Config
from easyr1.data.prompts import build_prompt
from easyr1.engines.protocol import Completion, Request, Sample
from easyr1.learner.loss import ActorLoss, MicroBatch
from easyr1.messages import UserError
from easyr1.methods.batch import Batch
from easyr1.methods.protocol import Method
from easyr1.models.prompt_format import PromptFormat
from easyr1.preflight.reward_trial import scorer
from easyr1.preflight.text import counted
from easyr1.records import Episode, Group, LocalPixels, MiniBatch, Prompt, Task, TokenScores, Trunk, Turn, branches_of
from easyr1.rewards.routing import Rewards
from easyr1.tracking.stopwatch import Stopwatch
from easyr1.training.rollout.generate import Draw, GroupSpec, training_sampling
from easyr1.training.rollout.plugged import PluginGenerator


class _NoModel:
    """It stands in for the engines and the learners. Responses are the row's answer and a wrong one, in turn."""

    def __init__(self, config: Config, prompt_format: PromptFormat, task: Task) -> None:
        self.config, self.format, self.answer = config, prompt_format, task.answer
        self.executor, self.engines = SimpleNamespace(store=LocalPixels), SimpleNamespace(version=0)
        self.passes, self.rng = 0, np.random.default_rng(0)
        self.requests: list[Request] = []

    @property
    def busy(self) -> bool:
        return bool(self.requests)

    def submit(self, request: Request, engine: int) -> None:
        self.requests.append(request)

    def abort(self, request_ids: set[int]) -> list[Completion]:
        self.requests = [request for request in self.requests if request.id not in request_ids]
        return []

    def advance(self) -> list[Completion]:
        requests, self.requests = self.requests, []
        return [Completion(each.id, self.samples(each.n, each.sampling.max_tokens), 0) for each in requests]

    def samples(self, n: int, most_tokens: int) -> list[Sample]:
        texts = ["I do not know." if index % 2 else f"Answer: {self.answer}" for index in range(n)]
        ids = [np.array(self.format.tokenize(text)[:most_tokens], np.int64) for text in texts]
        return [Sample(each, self._column(len(each), -1), "stop") for each in ids]

    def compute_log_probs(self, trunks: list[Trunk], model: str = "actor") -> list[TokenScores[np.ndarray]]:
        lengths = [len(branch.ids) for branch in branches_of(trunks)]
        return [TokenScores(*(self._column(length, scale) for scale in (-1, 1, 0.1, 0))) for length in lengths]

    def _column(self, tokens: int, scale: float) -> np.ndarray:
        return scale * self.rng.uniform(0.1, 2, tokens).astype(np.float32)


def try_scripts(
    config: Config, method: Method, prompt_format: PromptFormat, task: Task, rewards: Rewards, total_steps: int
) -> Iterator[str]:
    """Take step 1 for one row, without a model. Raises the `UserError` that a run would."""
    model: Any = _NoModel(config, prompt_format, task)
    method.start(model, total_steps, Stopwatch(lambda _: None))
    prompt, plugin = build_prompt(task, prompt_format), method.plugin
    if plugin and "row_weight" in plugin.hooks:
        plugin.row_weight(task, plugin.step(1))
    if plugin and "rollout" in plugin.hooks:
        spec, draw = GroupSpec(config.worker.rollout.n, training_sampling(config)), Draw(0, task, 0, prompt)
        generator = PluginGenerator(model, spec, 1, plugin, prompt_format, LocalPixels, rewards, lambda: None)
        with plugin.state_fixed("`rollout`"), closing(generator):
            generator.start(draw, 0)
            while not generator.advance():
                pass
        assert draw.group is not None
        group = draw.group
    else:
        group = _made_up_group(model, task, prompt, rewards)
    if group.episodes:
        method.prepare(batch := Batch(1, [group]))
        for mini_batch in batch.actor_mini_batches[:1]:
            _try_loss(config, method.losses.actor, mini_batch, model)
    method.state_dict()
    if plugin:
        yield f"{plugin.name} has {', '.join(plugin.hooks)}."
    yield f"Your scripts ran on {task.location}, with {counted(len(group.episodes), 'made-up response')}."
    for name, other in group.other_prompts.items():
        sizes = "".join(f", {each.shape.kind} {each.shape.size.width}x{each.shape.size.height}" for each in other.media)
        yield f"  {name}: {len(other.ids)} tokens{sizes}"


def _made_up_group(model: _NoModel, task: Task, prompt: Prompt, rewards: Rewards) -> Group:
    """The reward gives its scores their names. `overall` alternates between 1 and 0, so that there is an advantage."""
    samples = model.samples(model.config.worker.rollout.n, model.config.data.max_response_length)
    texts, episodes = [model.format.tokenizer.decode(sample.ids) for sample in samples], []
    for index, scores in enumerate(scorer(rewards, model.format.tokenize)(task, texts)):
        turn = Turn(prompt, samples[index].ids, samples[index].log_probs, "stop", 0, texts[index])
        if scores:
            episodes.append(Episode([turn], scores | {"overall": float(index % 2 == 0)}))
    return Group(task, episodes, greedy_reward=0.0)


def _try_loss(config: Config, loss: ActorLoss, mini_batch: MiniBatch, model: _NoModel) -> None:
    if not mini_batch.trunks:
        return
    loss.begin_update(mini_batch, model.compute_log_probs)
    columns = zip(*model.compute_log_probs(mini_batch.trunks), strict=True)
    outputs = TokenScores(*(torch.tensor(np.concatenate(column), requires_grad=True) for column in columns))
    value, _ = loss(outputs, MicroBatch(branches_of(mini_batch.trunks), mini_batch, torch.device("cpu")))
    value.backward()
    if not all(each.isfinite().all() for each in (value, *(x.grad for x in outputs if x.grad is not None))):
        raise UserError(f"{' or '.join(config.loss_scripts)}: the loss or its gradient is not finite.")
