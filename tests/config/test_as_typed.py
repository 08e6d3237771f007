"""Configs as people type and paste them."""

import pytest
import yaml

from easyr1.cli.main import main
from easyr1.config.load import build_config, parse_values
from easyr1.messages import UserError
from tests.support.runs import MIXED_ROWS


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("```yaml\ndata:\n  seed: 2\n```\n", "line 1 .* cannot start any token.* Markdown fence"),
        ("data:\n\tseed: 2\n", "line 2 .* a tab"),
        ("data:\n  seed:\u00a02\n  shuffle: true\n", "line 3 .* the line before.* no-break"),
        ("data:\n  seed:2\n  shuffle: true\n", "line 3 .* the line before.* a space after it"),
        ("data:\n  seed = 2\n  shuffle: true\n", "line 3 .* the line before.* plain colon"),
        ("data:\n  seed: 2\n shuffle: true\n", "line 3 .* indentation"),
    ],
)
def test_broken_yaml_gets_its_line_the_parsers_cause_and_the_fix(tmp_path, text, expected):
    (tmp_path / "config.yaml").write_text(text, encoding="utf-8")
    with pytest.raises(UserError, match=expected):
        build_config(tmp_path / "config.yaml")


def test_names_match_in_any_case_but_paths_stay():
    for typed, meant in (("GRPO", "grpo"), ("Mine.py:GRPO", "Mine.py:GRPO")):
        config, errors = parse_values({"algorithm": {"adv_estimator": typed}}, ["worker.actor.loss_type=GSPO"])
        assert (config.algorithm.adv_estimator, config.worker.actor.loss_type, errors) == (meant, "gspo", {})


def test_a_config_in_onethinkers_style_trains(project, monkeypatch):
    """The fork's own keys, "" for what is unset, GPU settings without a GPU, and keys that KL leaves unused."""
    folder = project("qwen3_vl", rows=MIXED_ROWS[:4])
    ours = yaml.safe_load(folder.config.read_text())
    sharding = {"enable_full_shard": True, "enable_cpu_offload": False, "enable_rank0_init": True}
    data = {"train_files": "train.jsonl", "val_files": "", "format_prompt": "", "image_dir": None, "resize_size": 64}
    data |= {"max_prompt_length": 16384, "max_response_length": 6, "rollout_batch_size": 4, "val_batch_size": 1024}
    data |= {"min_pixels": 3136, "max_pixels": 1048576, "filter_overlong_prompts": False}
    algorithm = {"adv_estimator": "ema_grpo", "disable_kl": True, "use_kl_loss": True, "kl_penalty": "low_var_kl"}
    algorithm |= {"online_filtering": False, "filter_key": "accuracy", "filter_low": 0.0, "filter_high": 1.0}
    actor = {"global_batch_size": 2, "micro_batch_size_per_device_for_update": 1, "fsdp": sharding}
    actor |= {"model": ours["worker"]["actor"]["model"] | {"freeze_vision_tower": True}}
    actor |= {"optim": {"lr": 5e-6, "warmup_style": "constant"}}
    rollout = {"n": 4, "limit_images": 0, "gpu_memory_utilization": 0.7, "tensor_parallel_size": 2}
    reward = {"reward_type": "batch", "reward_function": "reward.py:score"}
    worker = {"actor": actor, "rollout": rollout, "ref": {"fsdp": sharding}, "reward": reward}
    trainer = {"total_epochs": 1, "experiment_name": "", "logger": ["file"], "n_gpus_per_node": 2, "save_freq": 1}
    trainer |= {"save_checkpoint_path": "", "find_last_checkpoint": False, "val_before_train": False}
    values = {"data": data, "algorithm": algorithm, "worker": worker, "trainer": trainer}
    folder.config.write_text(yaml.safe_dump(values))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.chdir(folder.folder)

    assert main(["train", "config=config.yaml"]) == 0
    run = folder.run("checkpoints/easy_r1/demo")
    assert run.steps == [1] and run.series("actor/grad_norm")[0] > 0
