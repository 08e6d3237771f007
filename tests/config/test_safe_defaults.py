"""What a config that leaves a key out gets, and that one which spells it out keeps its meaning."""

import json

import pytest

from easyr1.config.load import build_config
from easyr1.messages import UserError
from tests.support.runs import ROOT

KL = "algorithm.disable_kl=false"


@pytest.mark.parametrize(
    ("settings", "in_loss", "form"),
    [
        ([], True, "low_var_kl"),
        (["algorithm.use_kl_loss=true"], True, "low_var_kl"),
        (["algorithm.adv_estimator=ema_grpo", "algorithm.kl_penalty=mse"], True, "mse"),
        (["algorithm.use_kl_loss=false"], False, "kl"),
        (["algorithm.use_kl_loss=true", "algorithm.kl_penalty=kl"], True, "kl"),
        (["algorithm.kl_penalty=kl"], False, "kl"),
        (["algorithm.kl_type=adaptive"], False, "kl"),
        (["algorithm.adv_estimator=gae"], False, "kl"),
    ],
)
def test_kl(project, settings, in_loss, form):
    algorithm = build_config(project().config, [KL, *settings]).algorithm
    assert (algorithm.use_kl_loss, algorithm.kl_penalty) == (in_loss, form)


def test_a_tie_teaches_nothing(project):
    folder = project(reward="def score(items): return [float(i['step'] == 1) * (n % 2) for n, i in enumerate(items)]")
    with_signal, tied = folder.train(KL).series("actor/grad_norm")
    assert tied < 0.01 * with_signal


@pytest.mark.parametrize(
    ("settings", "is_corrected"),
    [
        ([], False),
        (["worker.rollout.dtype=bf16"], True),
        (["trainer.device=cuda", "trainer.n_gpus_per_node=1"], True),
        (["worker.rollout.dtype=bf16", "algorithm.importance_correction=false"], False),
        (["worker.rollout.dtype=bf16", "algorithm.adv_estimator=webrl"], False),
    ],
)
def test_half_precision_is_corrected_for(project, settings, is_corrected):
    assert build_config(project().config, settings, check_hardware=False).corrects_for_engine is is_corrected


def test_weights_in_half_precision_get_the_optimizer_that_keeps_small_updates(project):
    config, half = project().config, "worker.actor.fsdp.torch_dtype=bf16"
    assert build_config(config, [half]).worker.actor.optim.strategy == "adamw_bf16"
    assert build_config(config, [half, "worker.actor.optim.strategy=adamw"]).worker.actor.optim.strategy == "adamw"


def test_a_filter_that_is_spelled_out_drops_any_share(project):
    assert build_config(project().config, ["data.filter_overlong_prompts=true"]).data.max_overlong_share == 1


def test_a_hidden_credential_is_refused(project):
    with pytest.raises(UserError, match="Give the credential again"):
        build_config(project().config, ["worker.reward.reward_function_kwargs={api_key: (hidden)}"])


def test_the_base_config_gives_the_tower_no_adapters(project):
    run_config = project("qwen2_5_vl")
    base = build_config(ROOT / "examples/gpu_base.yaml", ["worker.actor.model.lora.rank=4"], check_hardware=False)
    lora = base.worker.actor.model.lora
    settings = f"worker.actor.model.lora={{rank: 4, exclude_modules: '{lora.exclude_modules}'}}"
    adapted = run_config.train(settings, "trainer.max_steps=1").tensors()
    assert adapted and not [name for name in adapted if "visual" in name]


def test_a_runs_config_under_another_name_is_a_new_run(project, tmp_path, monkeypatch):
    run = project().train("trainer.max_steps=1")
    record = json.loads((run.folder / "experiment_config.json").read_text())
    monkeypatch.chdir(tmp_path)
    (copy := tmp_path / "copy.json").write_text(json.dumps(record))
    assert build_config(copy).run_folder == str(run.folder)
    assert build_config(copy, ["trainer.experiment_name=second"]).run_folder == "checkpoints/easy_r1/second"
    record["trainer"]["experiment_name"] = "third"
    copy.write_text(json.dumps(record))
    assert build_config(copy).run_folder == "checkpoints/easy_r1/third"
    assert build_config(copy, ["trainer.save_checkpoint_path=own"]).run_folder == "own"
