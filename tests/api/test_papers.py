"""Each shipped paper over a whole step of two updates, against its formulas on plain transformers.

The run's randomness is taken as given: what the engine sampled, the altered pixels, and the pairs that were drawn.
"""

import ast
import math
import re
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from easyr1.cluster.workers import Workers
from easyr1.engines.transformers.shared_prompt_engine import SharedPromptEngine
from easyr1.methods.plugged import method
from easyr1.records import branches_of
from tests.support import oracle
from tests.support.prompts import assert_same_gradients
from tests.support.runs import REWARD, ROOT, Project

PAPERS = ROOT / "examples" / "papers"
ROWS = [["image"], ["video"], [], ["image", "image"], *[[]] * 4]
LR, CLIP = 0.3, 1e-7  # with gradients far below its epsilon, AdamW does not amplify their rounding
SETTINGS = [
    "data.shuffle=false",
    "trainer.max_steps=1",
    "data.max_prompt_length=900",
    "worker.actor.global_batch_size=2",
]
SETTINGS += [f"worker.actor.optim={{lr: {LR}, weight_decay: 0}}", f"worker.actor.max_grad_norm={CLIP:.1e}"]
SETTINGS += ["worker.actor.max_tokens_per_pack=200"]


@pytest.fixture
def step(tmp_path, tiny_model, monkeypatch):
    """`step(paper, ...)` trains one step, and returns what it sampled for each row, its views and its updates."""
    seen = SimpleNamespace(requests={}, samples={}, views=[], updates=[], scored=[])

    def spy(owner, name, note):
        original = getattr(owner, name)

        def spying(*arguments, **options):
            result = original(*arguments, **options)
            note(result, *arguments)
            return result

        monkeypatch.setattr(owner, name, spying)

    spy(SharedPromptEngine, "submit", lambda _, __, request: seen.requests.update({request.id: request}))
    spy(SharedPromptEngine, "step", lambda done, _: seen.samples.update({x.request_id: x.samples for x in done}))
    spy(method, "view_prompt", lambda prompt, *_: seen.views.append(prompt))
    spy(Workers, "update", lambda _, __, ___, mini_batch, *____: seen.updates.append(mini_batch))
    spy(Workers, "compute_log_probs", lambda _, __, trunks, ___: seen.scored.append(trunks))

    def train(paper, *overrides):
        folder = Project(tmp_path, tiny_model("qwen2_5_vl"), ROWS, REWARD.replace("> 0.2", "> 0"), frame_lists=True)
        folder.config = [str(folder.config), f"{PAPERS / paper}.yaml"]
        seen.run = folder.train(*SETTINGS, *overrides)
        seen.model, seen.processor = oracle.load(folder.model)
        seen.rows = [
            [
                [sampled(seen.processor, request.prompt, sample.ids) for sample in seen.samples[number]]
                for number, request in seen.requests.items()
                if f"Row {row}." in request.prompt.text
            ]
            for row in range(4)
        ]  # [row][request][response]
        return seen

    return train


def sampled(processor, prompt, ids):
    text = processor.tokenizer.decode(ids, skip_special_tokens=True)
    share = sum("a" <= c <= "z" for c in text) / len(ids)  # the project's reward
    return SimpleNamespace(prompt=prompt, ids=ids, text=text, reward=share, accuracy=float(share > 0))


def log_probs(seen, response, prompt=None):
    return oracle.response_log_probs(seen.model, seen.processor, prompt or response.prompt, response.ids)


def prepared(seen, groups):
    """GRPO's advantages, and the old log-probs. Returns the two mini-batches."""
    for group in groups:
        rewards = np.array([response.reward for response in group])
        for response in group:
            response.advantage = (response.reward - rewards.mean()) / (rewards.std(ddof=1) + 1e-6)
            response.old = log_probs(seen, response).detach()
    return [groups[0] + groups[1], groups[2] + groups[3]]


def clipped(response, now):
    ratio, advantage = (now - response.old).exp(), response.advantage
    loss = torch.maximum(-advantage * ratio, -advantage * ratio.clamp(0.8, 1.3))
    return loss.clamp(max=-3 * advantage) if advantage < 0 else loss


def k3(gap):
    return (gap.exp() - gap - 1).clamp(max=10)


def assert_trained_on(seen, mini_batches, token_loss=clipped):
    optimizer, norms = torch.optim.AdamW(seen.model.parameters(), LR, weight_decay=0), []
    for responses in mini_batches:
        for weight in seen.model.parameters():
            weight.grad = torch.zeros_like(weight)
        torch.cat([token_loss(response, log_probs(seen, response)) for response in responses]).mean().backward()
        norms.append(float(torch.nn.utils.clip_grad_norm_(seen.model.parameters(), CLIP)))
        optimizer.step()
    expected = {f"optimizer.{name}.exp_avg": optimizer.state[p]["exp_avg"] for name, p in seen.model.named_parameters()}
    assert seen.run.series("actor/grad_norm") == pytest.approx([np.mean(norms)], rel=1e-3)
    assert_same_gradients(
        *({name: 1e9 * x for name, x in each.items()} for each in (seen.run.gradients(), expected)), 3e-3
    )
    assert seen.run.series("rollout/logprob_gap_max")[0] < 1e-3


def with_masked_views(seen, share):
    """The groups, once it is checked that each view is its prompt with whole patches blackened."""
    groups, black = [row[0] for row in seen.rows], []
    for group, view in zip(groups, seen.views, strict=True):
        assert view.ids.tolist() == group[0].prompt.ids.tolist()
        for own, masked in zip(group[0].prompt.media, view.media, strict=True):
            frames, height, width, _ = own.pixels.get().shape
            patches = [x.pixels.get().reshape(frames, height // 14, 14, width // 14, 14, 3) for x in (own, masked)]
            is_black = ~patches[1].any((2, 4, 5))
            assert (is_black | (patches[0] == patches[1]).all((2, 4, 5))).all()
            black += is_black.ravel().tolist()
        for response in group:
            response.view, response.masked = view, log_probs(seen, response, view).detach()
    assert np.mean(black) == pytest.approx(share, abs=0.1)
    return groups


@pytest.mark.parametrize("with_gradient", [False, True])
def test_papo(step, with_gradient):
    seen = step("papo", f"algorithm.plugin_kwargs={{gamma: 0.5, eta: 0.3, views_have_gradient: {with_gradient}}}")

    def loss(response, now):
        masked = log_probs(seen, response, response.view) if with_gradient else response.masked
        return clipped(response, now) - 0.5 * k3(masked - now) - 0.3 * now - 0.3 * masked

    assert_trained_on(seen, prepared(seen, with_masked_views(seen, 0.6)), loss)


def test_a_view_costs_one_pass_with_one_prompt_for_each_group(step):
    seen = step("papo")
    views, old = seen.scored  # the second is for the second mini-batch, as without a plugin
    assert [len(trunk.branches) for trunk in views] == [4] * 4 and len(old) == 2
    prompts = sum(len(row[0][0].prompt.ids) for row in seen.rows)
    responses = sum(len(response.ids) for row in seen.rows for response in row[0])
    assert seen.run.series("plugin/view_tokens") == [prompts + responses]
    assert seen.run.series("plugin/view_tokens_unshared") == [4 * prompts + responses]


def test_vppo(step):
    seen = step("vppo")
    mini_batches = prepared(seen, with_masked_views(seen, 0.5))
    responses = [*mini_batches[0], *mini_batches[1]]
    means = np.array([float(k3((each.masked - each.old).double()).mean()) for each in responses])
    scaled = (means - means.min()) / (means.max() - means.min())
    for response, z in zip(responses, scaled, strict=True):
        response.advantage *= 0.9 + 0.1 * z / scaled.mean()
        dependence = k3((response.masked - response.old).double()).tolist()
        top = sorted(range(len(dependence)), key=lambda place: -dependence[place])[: math.ceil(0.4 * len(dependence))]
        response.kept = torch.tensor([place in top for place in range(len(dependence))])
    assert_trained_on(seen, mini_batches, lambda response, now: clipped(response, now) * response.kept - 0.06 * now)


def test_high_entropy(step):
    seen = step("high_entropy")
    mini_batches = prepared(seen, [row[0] for row in seen.rows])
    responses = [*mini_batches[0], *mini_batches[1]]
    for each in responses:
        whole = oracle.response_distribution(seen.model, seen.processor, each.prompt, each.ids).detach()
        each.entropy = -(whole.exp() * whole).sum(-1)
    entropies = torch.cat([each.entropy for each in responses])
    lowest_kept = entropies.topk(math.ceil(0.2 * len(entropies))).values[-1]
    # A group's first tokens share their entropy, so more than a fifth may be kept.
    share = (entropies >= lowest_kept - 1e-6).float().mean()
    assert_trained_on(seen, mini_batches, lambda x, now: clipped(x, now) * (x.entropy >= lowest_kept - 1e-6) / share)


@pytest.mark.parametrize("corrects", [False, True])
def test_noisy_rollout(step, corrects):
    """The gap guard and the importance correction leave the responses to the noisy image alone."""
    seen = step("noisy_rollout", f"algorithm.importance_correction={corrects}", "algorithm.plugin_kwargs.strength=300")
    signal = math.prod(1 - 1e-5 - (5e-3 - 1e-5) / (1 + math.exp(6 - 12 * index / 999)) for index in range(301))
    clean, noisy = (np.float64(request[0].prompt.media[0].pixels.get()) / 255 for request in seen.rows[1])
    grey = abs(clean - 0.5) < 0.1  # where the noise is hardly ever clamped
    assert (noisy - math.sqrt(signal) * clean)[grey].std() == pytest.approx(math.sqrt(1 - signal), rel=0.03)
    for from_clean, from_noisy in seen.rows:
        assert len(from_clean) == len(from_noisy) == 2
        for response in from_noisy:
            response.prompt = from_clean[0].prompt
    assert_trained_on(seen, prepared(seen, [from_clean + from_noisy for from_clean, from_noisy in seen.rows]))


def test_shuffle_r1(step):
    seen = step("shuffle_r1", "worker.rollout.n=8", "algorithm.plugin_kwargs.draws=4")
    groups = [row[0] for row in seen.rows]
    prepared(seen, groups)
    by_ids = {response.ids.tobytes(): response for group in groups for response in group}
    drawn = [[by_ids[branch.ids.tobytes()] for branch in branches_of(update.trunks)] for update in seen.updates]
    assert [len(each) for each in drawn] == [8, 8]  # half of the 32
    for group in groups:
        ranked = sorted(group, key=lambda response: -response.reward)
        for responses in drawn:
            uses = [sum(each is response for each in responses) for response in ranked]
            assert uses == uses[::-1] and not any(uses[2:6])  # whole pairs, and only the outer two
    uses = Counter(id(response) for responses in drawn for response in responses)
    assert max(uses.values()) > 1 and [len(branches_of(trunks)) for trunks in seen.scored] == [len(uses)]
    assert_trained_on(seen, drawn)


def test_vision_sr1(step):
    seen = step("vision_sr1", "algorithm.plugin_kwargs.pattern='([a-z].)'", "worker.rollout.n=8")
    bonuses = []
    for first, *second_passes in seen.rows:
        assert "between <description> and" in first[0].prompt.text
        described = [each for each in first if first[0].prompt.media and re.search("(?s)[a-z].", each.text)]
        for response, [answer] in zip(described, second_passes, strict=True):
            assert not answer.prompt.media and f": {re.search('(?s)[a-z].', response.text)[0]}\n" in answer.prompt.text
            response.reward += answer.accuracy
            bonuses.append(answer.accuracy)
    assert set(bonuses) == {0, 1}
    assert_trained_on(seen, prepared(seen, [row[0] for row in seen.rows]))


def test_t_grpo(step):
    seen = step("t_grpo", "worker.rollout.n=16", "algorithm.plugin_kwargs={min_tokens: 6, factor: 0.1}")
    assert [[len(request) for request in row] for row in seen.rows] == [[16], [16, 8], [16], [16]]
    ordered, shuffled = ([frame.tobytes() for frame in x[0].prompt.media[0].pixels.get()] for x in seen.rows[1])
    assert ordered != shuffled and sorted(ordered) == sorted(shuffled)
    for responses, *other in seen.rows:
        right = [response for response in responses if response.accuracy]
        helps = other and np.mean([x.accuracy for x in responses]) >= 0.1 * np.mean([x.accuracy for x in other[0]])
        assert not other or (helps and right)
        for response in right:
            response.reward += 0.3 * bool(helps) + 0.2 * (len(right) >= 2 and len(response.ids) >= 6)
    assert_trained_on(seen, prepared(seen, [row[0] for row in seen.rows]))


@pytest.mark.parametrize("file", sorted(PAPERS.glob("*.py")), ids=lambda file: file.stem)
def test_a_paper_is_short_and_imports_only_public_names(file):
    source = file.read_text()
    imported = [node.module for node in ast.walk(ast.parse(source)) if isinstance(node, ast.ImportFrom)]
    assert [name for name in imported if name.startswith("easyr1")] == ["easyr1.api"] and "import easyr1" not in source
    assert len(source.splitlines()) <= 60 and "arXiv" in source
