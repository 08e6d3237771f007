"""Two steps of two mini-batches against an independent trainer: the wiring between the parts, not their formulas."""

import json
from collections import defaultdict

import pytest
import torch

from easyr1.engines.transformers.shared_prompt_engine import SharedPromptEngine
from tests.support.reference_trainer import Recipe, ReferenceTrainer
from tests.support.tiny_models import build

# It depends on the row's answer too, and the rows whose answer is 2 or 5 always tie.
REWARD = """
def grade(text, length, answer):
    share = 0.0 if answer in "25" else sum(ord(c) % 3 == int(answer) % 3 for c in text) / length
    return {"overall": share, "accuracy": float(share > 0.3)}

def score(items):
    return [grade(each["response"], each["response_length"], each["ground_truth"]) for each in items]
"""
ACTOR = "worker.actor."
BASE = ["data.shuffle=false", "data.max_response_length=12", f"{ACTOR}global_batch_size=2", f"{ACTOR}optim.lr=2e-3"]
KL = ["algorithm.disable_kl=false", "algorithm.kl_coef=0.3"]
KL_IN_REWARD = [*KL, "algorithm.use_kl_loss=false"]
CORRECTED = ["algorithm={importance_correction: true, importance_cap: 1.02}", "worker.rollout.dtype=bf16"]
CASES = {
    "plain, in several packs": (Recipe(), [f"{ACTOR}max_tokens_per_pack=70"]),
    "an entropy bonus": (Recipe(entropy_coef=0.05), ["algorithm.entropy_coef=0.05"]),
    "KL in the loss, the importance correction, top-k and another temperature": (
        Recipe(
            kl_in="loss", kl_coef=0.3, importance_cap=1.02, temperature=0.7, top_k=40, average="seq", max_grad_norm=5
        ),
        [
            *(*KL, *CORRECTED, "algorithm={use_kl_loss: true, kl_penalty: low_var_kl}"),
            *("worker.rollout={temperature: 0.7, top_k: 40}", "worker.actor={loss_avg_mode: seq, max_grad_norm: 5}"),
        ],
    ),
    "adaptive KL in the reward, with filtering": (
        Recipe(kl_in="reward", kl_coef=0.3, kl_target=0.1, keeps=(0.01, 0.99), temperature=1.3),
        [
            *(
                *KL_IN_REWARD,
                "algorithm={kl_type: adaptive, kl_horizon: 20, online_filtering: true, filter_key: accuracy}",
            ),
            "worker.rollout.temperature=1.3",
        ],
    ),
    "two epochs, corrected": (Recipe(importance_cap=1.02, epochs=2), [*CORRECTED, f"{ACTOR}ppo_epochs=2"]),
    "responses outside a band are masked": (
        Recipe(band=(0.998, 1.003), importance_cap=1.02, entropy_coef=0.05),
        [*CORRECTED, "algorithm={ratio_mask_low: 0.998, ratio_mask_high: 1.003, entropy_coef: 0.05}"],
    ),
    "the engine's log-probs as the old ones, with top-k": (
        Recipe(old_from_engine=True, top_k=40),
        ["algorithm.old_log_probs=engine", "worker.rollout={dtype: bf16, top_k: 40}"],
    ),
    "the engine's log-probs as the old ones, also for KL in the reward": (
        Recipe(old_from_engine=True, kl_in="reward", kl_coef=0.3),
        [*KL_IN_REWARD, "algorithm.old_log_probs=engine", "worker.rollout.dtype=bf16"],
    ),
    "PPO, with a warm-up": (
        Recipe(gae=(0.9, 0.8), kl_in="reward", kl_coef=0.3, warmup_steps=2),
        [
            *(*KL, "algorithm={adv_estimator: gae, gamma: 0.9, lam: 0.8}", f"{ACTOR}optim.lr_warmup_steps=2"),
            "worker.critic={global_batch_size: 1, cliprange_value: 0.02, optim: {lr: 5e-3}}",
        ],
    ),
}


@pytest.fixture
def sampled(monkeypatch):
    """What the engine returned, by the version of its weights and the prompt's ids, in the order asked."""
    requests, found = {}, defaultdict(dict)
    submit, step = SharedPromptEngine.submit, SharedPromptEngine.step

    def noting_submit(engine, request):
        requests[request.id] = []  # filled when it completes
        found[engine.version].setdefault(tuple(request.prompt.ids.tolist()), []).append(requests[request.id])
        submit(engine, request)

    def noting_step(engine):
        for completion in (completions := step(engine)):
            requests[completion.request_id] += [(s.ids.tolist(), s.log_probs.tolist()) for s in completion.samples]
        return completions

    monkeypatch.setattr(SharedPromptEngine, "submit", noting_submit)
    monkeypatch.setattr(SharedPromptEngine, "step", noting_step)
    return found


def early_stopping_model(folder):
    """Many tokens end a response, so that responses differ in length."""
    path = folder / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"eos_token_id": [258, *range(200, 225)]}))
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return early_stopping_model(build("qwen3", tmp_path_factory.mktemp("stopping")))


def distance(stored, trained, start):
    """Between the two trainers' weights, as a share of how far the weights have moved."""
    ours = torch.cat([stored[f"model.{name}"].flatten() for name, _ in trained.named_parameters()])
    theirs = torch.nn.utils.parameters_to_vector(trained.parameters()).detach()
    return float((ours - theirs).norm() / (theirs - start).norm())


@pytest.mark.parametrize("case", CASES)
def test_the_weights_are_the_reference_trainers(project, model, sampled, case):
    (recipe, overrides), folder, script = CASES[case], project(reward=REWARD), {}
    run = folder.train(*BASE, f"{ACTOR}model.model_path={model}", *overrides)

    exec(REWARD, script)
    rows = [json.loads(line) for line in (folder.folder / "train.jsonl").read_text().splitlines()]
    reference = ReferenceTrainer(model, rows, script["grade"], recipe)
    models = {"actor": reference.actor} | ({"critic": reference.critic} if recipe.gae else {})
    starts = {role: torch.nn.utils.parameters_to_vector(each.parameters()).detach() for role, each in models.items()}
    assert len(sampled) == 2
    for by_prompt in sampled.values():
        reference.step(lambda prompt, by_prompt=by_prompt: by_prompt[tuple(prompt)].pop(0))

    assert run.series("response_length/min")[0] < run.series("response_length/max")[0]
    for ours, expected in zip(run.log, reference.log, strict=True):
        gap = expected.pop("rollout/logprob_gap_mean")  # the engine had the reference's weights of that step
        assert gap < (0.05 if recipe.importance_cap or recipe.old_from_engine else 1e-3)
        assert {name: ours[name] for name in expected} == pytest.approx(expected, rel=1e-3)
    assert bool(run.series("timing_s/old")) != recipe.old_from_engine
    assert not recipe.band or 0 < run.series("actor/masked_share")[0] < 1
    for role, trained in models.items():
        assert distance(run.tensors(role=role), trained, starts[role]) < 2e-3


def test_each_draw_has_its_own_seed_and_validation_its_own_sampling(project):
    """With a rate of 0 the weights stay, so only the seeds can make a row's second draw differ from its first."""
    greedy = "worker.rollout.val_override_config={n: 2, temperature: 0, max_tokens: 3}"
    settings = ["data.val_files=val.jsonl", "trainer={max_steps: 4, dump_rollouts: true}", f"{ACTOR}optim.lr=0"]
    run = project().train(greedy, *settings)
    trained = [tuple(texts) for _, split, _, texts in run.responses if split == "train"]
    assert len(set(trained)) == len(trained) == 16
    assert all(texts == texts[:1] * 2 for _, split, _, texts in run.responses if split != "train")
    assert run.series("val_response_length/max") == [3, 3]
