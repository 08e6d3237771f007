"""Whole runs in one process."""

import json

import numpy as np
import pytest
import torch

from easyr1.config.schema import ESTIMATORS
from easyr1.messages import UserError
from easyr1.methods import batch
from tests.support import oracle
from tests.support.prompts import assert_same_gradients
from tests.support.runs import MIXED_ROWS, REWARD

pytestmark = pytest.mark.slow

KL = ["algorithm.disable_kl=false", "algorithm.kl_coef=0.1", "algorithm.use_kl_loss=false"]
DUMP = "trainer.dump_rollouts=true"


def test_a_tiny_model_learns_and_plain_transformers_loads_it(project):
    run = project("qwen2_5_vl", rows=MIXED_ROWS).train("trainer.max_steps=22", "data.val_files=val.jsonl")
    before, after = run.series("val/reward_score")
    assert before < 0.25 and after > before + 0.4
    assert max(run.series("rollout/logprob_gap_max")) < 1e-3
    assert [line["step"] for line in run.log] == list(range(23))
    assert json.loads((run.folder / "experiment_log.jsonl").read_text().splitlines()[1])["reward"]["overall"] >= 0

    model, _ = oracle.load(run.folder / "global_step_22" / "actor" / "huggingface")
    trained = run.tensors()
    assert all(torch.equal(weight, trained[f"model.{name}"]) for name, weight in model.named_parameters())


def test_easyr1s_metric_names(project):
    run = project().train(*KL, "trainer.max_steps=1", "data.val_files=val.jsonl")
    spreads = ["response_length", "prompt_length", "val_response_length", "global_seqlen"]
    spreads += [f"critic/{name}" for name in ("score", "rewards", "advantages", "returns")]
    actor = "pg_loss pg_clipfrac_higher pg_clipfrac_lower ppo_kl entropy_loss grad_norm lr kl_coef kl_penalty"
    timings = "step gen reward old ref adv update_actor validation save_checkpoint"
    expected = {f"{name}/{what}" for name in spreads for what in ("mean", "max", "min")}
    expected |= {f"actor/{name}" for name in actor.split()} | {f"timing_s/{name}" for name in timings.split()}
    expected |= {"reward/overall", "val/reward_score", "val/accuracy_reward", "timing_per_token_ms/gen"}
    expected |= {"perf/total_num_tokens", "perf/time_per_step", "perf/throughput", "perf/cpu_memory_used_gb"}
    assert expected <= run.log[1].keys()


def test_the_plain_path_and_any_budget_train_alike(project):
    folder = project("qwen3_vl", rows=MIXED_ROWS)
    common = [*KL, DUMP, "algorithm.use_kl_loss=true", "algorithm.kl_penalty=low_var_kl", "worker.actor.optim.lr=1e-5"]
    common += ["worker.actor.global_batch_size=2", "worker.actor.ppo_epochs=2"]
    plain = folder.train(*common, "worker.actor.padding_free=false", name="plain")
    for budget in (1, 5000):
        fast = folder.train(*common, f"worker.actor.max_tokens_per_pack={budget}", name=f"fast-{budget}")
        assert fast.responses == plain.responses
        assert_same_gradients(fast.gradients(), plain.gradients())
    assert float(fast.tensors()["optimizer.lm_head.weight.step"]) == 2 * 2 * 2
    assert plain.series("perf/shared_token_share") == [0, 0] and min(fast.series("perf/shared_token_share")) > 0.6


def test_skipping_groups_without_advantage_changes_nothing(project, monkeypatch):
    folder = project(reward=REWARD.replace('"overall": share', '"overall": float(share > 0.3)'))
    settings = ["worker.actor.global_batch_size=2", "worker.actor.optim.lr=1e-5"]
    skipping = folder.train(*settings, name="skipping")
    monkeypatch.setattr(batch, "has_advantage", lambda branch: True)
    assert_same_gradients(skipping.gradients(), folder.train(*settings, name="all").gradients())
    assert 0 < np.mean(skipping.series("rollout/zero_advantage_share")) < 1


def test_a_step_without_any_advantage_still_measures_the_gap(project):
    run = project(reward="def score(items): return [1.0] * len(items)").train()
    assert run.series("actor/grad_norm") == [0, 0]
    assert len(run.series("rollout/logprob_gap_max")) == 2


def test_the_gap_is_measured_on_the_truncated_distribution(project):
    sampling = ["worker.rollout.temperature=0.6", "worker.rollout.top_p=0.8", "worker.rollout.top_k=20"]
    run = project().train(*sampling, "algorithm.importance_correction=true")
    assert max(run.series("rollout/logprob_gap_max")) < 1e-3
    assert run.series("actor/importance_weight") == pytest.approx([1, 1], abs=1e-4)


@pytest.mark.parametrize("estimator", [name for name in ESTIMATORS[1:] if name != "webrl"])
def test_every_estimator_learns(project, estimator):
    rewards = project().train(f"algorithm.adv_estimator={estimator}", "trainer.max_steps=12").series("reward/overall")
    assert np.mean(rewards[-3:]) > np.mean(rewards[:3]) + 0.1


@pytest.mark.parametrize("form", ["mse", "full"])
def test_kl_in_the_reward_with_an_adaptive_weight(project, form):
    adaptive = ["algorithm.kl_type=adaptive", "algorithm.kl_horizon=160", "algorithm.kl_target=1e-4"]
    run = project().train(*KL, *adaptive, f"algorithm.kl_penalty={form}", "trainer.max_steps=3")
    assert run.series("actor/kl_coef") == pytest.approx([0.1, 0.1 * 0.98, 0.1 * 0.98 * 1.02])
    first, last = run.log[0], run.log[-1]
    assert first["actor/kl_penalty"] == pytest.approx(0, abs=1e-6) and last["actor/kl_penalty"] > 1e-3
    penalty = last["actor/kl_coef"] * last["actor/kl_penalty"] * last["response_length/mean"]
    assert last["critic/score/mean"] - last["critic/rewards/mean"] == pytest.approx(penalty, rel=0.1)


def test_lora_learns_with_its_own_reference(project):
    lora = ["worker.actor.model.lora.rank=8", "algorithm.disable_kl=false", "algorithm.use_kl_loss=true"]
    run = project().train(*lora, "trainer.max_steps=12")
    assert np.mean(run.series("reward/overall")[-3:]) > np.mean(run.series("reward/overall")[:3]) + 0.1
    assert all(".lora_" in name for name in run.tensors())
    oracle.load(run.folder / "global_step_12" / "actor" / "huggingface")


def test_a_users_estimator_loss_and_transform(project):
    folder = project()
    (folder.folder / "mine.py").write_text(
        "def estimate(groups): return [group.rewards - group.rewards.mean() for group in groups]\n"
        "def loss(inputs): return -inputs.advantages * inputs.log_probs\n"
        "def transform(row): return {**row, 'answer': 'changed'}\n"
    )
    plugins = ["algorithm.adv_estimator=mine.py:estimate", "worker.actor.loss_type=mine.py:loss"]
    mine = folder.train(*plugins, "data.row_transform=mine.py:transform", DUMP, name="mine")
    assert_same_gradients(mine.gradients(), folder.train("algorithm.adv_estimator=dr_grpo").gradients())
    assert '"changed"' in next((mine.folder / "rollouts").iterdir()).read_text()


def test_mixed_precision_in_one_process(project):
    run = project("smolvlm", rows=MIXED_ROWS).train(
        *KL, "worker.actor.fsdp.mp_param_dtype=bf16", "worker.rollout.dtype=bf16", "worker.rollout.top_p=0.95",
        "worker.actor.optim.strategy=adamw_bf16", "trainer.max_steps=4",
    )  # fmt: skip
    assert 0 < max(run.series("rollout/logprob_gap_mean")) < 0.05
    assert run.series("actor/kl_penalty")[0] == 0
    assert {each.dtype for name, each in run.tensors().items() if name.startswith("model.")} == {torch.float32}


def test_validation_sets_are_reported_apart_and_val_only_never_trains(project):
    folder = project()
    sets = "data.val_files={few: val.jsonl, all: train.jsonl}"
    options = ["trainer.val_only=true", "trainer.val_before_train=false", "data.val_batch_size=3", DUMP]
    run = folder.train(sets, *options, "worker.rollout.val_override_config={n: 2, temperature: 0}")
    [line] = run.log
    assert line["val/reward_score"] == pytest.approx(
        (5 * line["val/few/reward_score"] + 8 * line["val/all/reward_score"]) / 13
    )
    assert run.steps == []
    assert len({task for _, _, task, _ in run.responses}) == len(run.responses) == 13
    assert all(first == second for *_, (first, second) in run.responses)


def test_a_model_without_an_adapter_says_so_once(project, caplog):
    project("gemma2").train()
    assert caplog.text.count("takes the padded path") == 1


def test_the_profiler_switch(project):
    assert len(list((project().train("trainer.profile_steps=[2]").folder / "profiles").iterdir())) == 1


def test_fewer_rows_than_a_batch(project):
    with pytest.raises(UserError, match="rollout_batch_size is 12, but only 8 training rows"):
        project().train("data.rollout_batch_size=12")
