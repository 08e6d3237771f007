import subprocess
import sys

import pytest

from easyr1.config import hardware
from easyr1.config.load import load_config
from easyr1.config.stages import build_stages
from easyr1.messages import UserError
from tests.support.runs import ROOT

YAML = """\
data:
  train_files: train.jsonl
  val_files: ""
  rollout_batch_size: 8
worker:
  actor:
    global_batch_size: 4
    model: {model_path: org/model}
  rollout: {n: 2}
  reward: {reward_function: reward.py}
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    (tmp_path / "train.jsonl").touch()
    (tmp_path / "reward.py").touch()
    monkeypatch.delenv("RAY_ADDRESS", raising=False)

    def loader(*overrides, gpus=0, text=YAML, encoding="utf-8"):
        monkeypatch.setattr(hardware, "count_gpus", lambda: gpus)
        (tmp_path / "config.yaml").write_bytes(text.encode(encoding))
        return load_config([f"config={tmp_path}/config.yaml", *overrides])

    return loader


def mistakes(load, *overrides, **options):
    with pytest.raises(UserError) as caught:
        load(*overrides, **options)
    return str(caught.value)


def test_defaults_on_a_cpu(load, tmp_path):
    config = load()
    actor, rollout = config.worker.actor, config.worker.rollout
    assert (config.trainer.device, config.world_size, rollout.name) == ("cpu", 1, "transformers")
    assert {actor.fsdp.mp_param_dtype, actor.fsdp.torch_dtype, config.worker.ref.fsdp.torch_dtype, rollout.dtype} == {
        "fp32"
    }
    assert (actor.clip_ratio_high, actor.optim.lr, config.algorithm.kl_coef) == (0.3, 1e-6, 1e-3)
    assert (config.trainer.logger, actor.model.trust_remote_code) == (["console", "file"], False)
    assert config.data.train_files == [str(tmp_path / "train.jsonl")] and config.data.val_files == []
    assert config.worker.reward.reward_function == f"{tmp_path}/reward.py:main"


def test_defaults_on_gpus(load, caplog):
    config = load(gpus=4)
    assert (config.trainer.device, config.world_size) == ("cuda", 4)
    assert (config.worker.actor.fsdp.torch_dtype, config.worker.actor.fsdp.mp_param_dtype) == ("fp32", "bf16")
    assert config.worker.ref.fsdp.torch_dtype == config.worker.rollout.dtype == "bf16"
    load("trainer.n_gpus_per_node=1", gpus=4)
    assert "3 of 4 GPUs stay unused" in caplog.text
    assert "8 GPUs wanted, 4 visible" in mistakes(load, "trainer.n_gpus_per_node=8", gpus=4)


def test_a_gpu_config_runs_on_a_laptop_with_notes(load, caplog):
    keys = ["trainer.n_gpus_per_node=8", "worker.rollout.tensor_parallel_size=2", "worker.actor.ulysses_size=2"]
    config = load(*keys, "worker.actor.offload.offload_params=true", "worker.rollout.enforce_eager=true")
    assert config.world_size == config.worker.actor.ulysses_size == config.worker.rollout.tensor_parallel_size == 1
    for key in ("n_gpus_per_node", "tensor_parallel_size", "offload_params", "enforce_eager"):
        assert caplog.text.count(key) == 1
    assert load(*keys, "trainer.device=cpu").world_size == 8


def test_overrides_and_variables(load, monkeypatch):
    monkeypatch.setenv("PROMPTS", "12")
    config = load(
        *("data.rollout_batch_size=${oc.env:PROMPTS,4}", "worker.rollout.n=${oc.env:UNSET_NAME,5}"),
        *("worker.actor.global_batch_size=${data.rollout_batch_size}", "worker.actor.optim.lr=2e-5"),
        *("trainer.experiment_name=007", "trainer.logger=['console','wandb']", "data.max_pixels=null"),
        *("worker.rollout.dtype=bfloat16", "worker.actor.optim.warmup_style=cosine", "data.format_prompt="),
        *("worker.reward.reward_function_kwargs.weight=0.5", "data.val_files=org/set:part@test"),
    )
    assert (config.data.rollout_batch_size, config.worker.actor.global_batch_size, config.worker.rollout.n) == (
        12,
        12,
        5,
    )
    assert (config.worker.actor.optim.lr, config.worker.actor.optim.lr_scheduler_type) == (2e-5, "cosine")
    assert (config.trainer.experiment_name, config.trainer.logger) == ("007", ["console", "wandb"])
    assert (config.data.max_pixels, config.data.format_prompt, config.worker.rollout.dtype) == (None, None, "bf16")
    assert config.worker.reward.reward_function_kwargs == {"weight": 0.5}
    assert config.data.val_files == ["org/set:part@test"]


def test_all_mistakes_come_together(load):
    message = mistakes(
        load,
        *("data.sede=1", "trainer.lr=1", "worker.rollout.top_p=2", "data.shuffle=maybe", "data.video_fps=fast"),
        *(
            "data.format_prompt=gone.jinja",
            "worker.actor.global_batch_size=3",
            "trainer.max_steps=${oc.env:UNSET_NAME}",
        ),
        *("algorithm.adv_estimator=ppo", "worker.actor=3", "oops"),
    )
    for part in ("data.sede: unknown key. Did you mean data.seed?", "Did you mean worker.actor.optim.lr?"):
        assert part in message
    for part in ("top_p: must be at most 1", "shuffle: expected true or false", "video_fps: expected a number"):
        assert part in message
    for part in (
        "gone.jinja does not exist",
        "UNSET_NAME",
        "but got 'ppo'",
        "this is a section",
        "oops: expected",
    ):
        assert part in message


def test_an_invalid_value_causes_no_false_second_mistake(load):
    assert "has 1 mistake:" in mistakes(load, "worker.actor.global_batch_size=four")
    assert "not a multiple of worker.actor.global_batch_size (3)" in mistakes(load, "worker.actor.global_batch_size=3")


def test_a_forks_config_with_blanks_gets_one_message(load):
    blanks = ["data.train_files=''", "worker.actor.model.model_path=''", "trainer.save_checkpoint_path=''"]
    others = [
        "worker.reward.reward_function=gone.py:f",
        "trainer.n_gpus_per_node=2",
        "worker.rollout.tensor_parallel_size=4",
    ]
    message = mistakes(load, *blanks, *others)
    assert "has 4 mistakes" in message and "4 does not divide the 2 GPUs" in message


def test_keys_without_effect_are_noted(load, caplog):
    load(
        "algorithm.disable_kl=true", "algorithm.use_kl_loss=true", "worker.critic.optim.lr=1", "algorithm.filter_low=0"
    )
    for note in ("KL is off: algorithm.use_kl_loss", "no critic: worker.critic.optim.lr", "off: algorithm.filter_low"):
        assert note in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_files_from_windows(load, encoding):
    assert load(text=YAML.replace("\n", "\r\n"), encoding=encoding) == load()


@pytest.mark.parametrize(
    ("text", "expected"),
    [(YAML + "\ttrainer: 1", "line 11 is not valid YAML"), (YAML + "data: {}", "duplicate key"), ("- a", "is a list")],
)
def test_broken_yaml(load, text, expected):
    assert expected in mistakes(load, text=text)


def test_mistakes_are_reported_before_torch_loads():
    program = (
        "import sys; from easyr1.cli.main import main; print(main(['train', 'data.sede=1']), 'torch' in sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=ROOT)
    assert result.stdout == "1 False\n"
    assert "data.seed" in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize("file", sorted((ROOT / "examples").rglob("*.yaml")), ids=lambda file: file.stem)
def test_every_example_loads(file, monkeypatch):
    monkeypatch.chdir(ROOT)
    # ALFWorld's tables are made from a download, so a shipped one stands in.
    keys = ("train_files", "val_files") if file.stem.startswith("alfworld") else ()
    tables = [f"data.{key}=examples/digits/val.jsonl" for key in keys]
    source = [str(ROOT / "examples/config.yaml"), str(file)] if file.parent.name == "papers" else file
    assert build_stages(source, tables, check_hardware=False)[-1].config.worker.rollout.n > 1


@pytest.mark.parametrize(
    ("overrides", "gpus", "compiles"),
    [
        ([], 1, True),
        ([], 0, False),
        (["worker.actor.use_torch_compile=false"], 1, False),
        (["worker.actor.compile_layers=False"], 1, False),
        (["worker.actor.compile_layers='true'", "worker.actor.use_torch_compile=false"], 0, True),
    ],
)
def test_layers_compile_on_a_gpu_unless_told_otherwise(load, overrides, gpus, compiles):
    assert load(*overrides, gpus=gpus).compiles_layers is compiles


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("worker.actor.compile_layers=all", "expected true or false or auto"),
        ("worker.actor.model.checkpointed_layers=-1", "must be at least 0"),
        ("worker.actor.model.checkpointed_layers=true", "expected a whole number or auto"),
        ("worker.actor.max_tokens_per_pack=16k", "expected a whole number or auto"),
    ],
)
def test_the_automatic_keys_take_auto_or_a_value(load, override, message):
    assert message in mistakes(load, override)


@pytest.mark.parametrize(
    ("overrides", "gpus", "note"),
    [
        (["actor.compile_layers=true", "actor.padding_free=false"], 1, "off: worker.actor.compile_layers"),
        (
            ["actor.model={checkpointed_layers: 2, enable_gradient_checkpointing: false}"],
            1,
            "off: worker.actor.model.checkpointed_layers",
        ),
        (["offload_interval=step"], 1, "true: worker.offload_interval"),
        (["offload_interval=never", "actor.offload.offload_params=true"], 1, "never: worker.actor.offload"),
        (["actor.max_tokens_per_pack=auto"], 0, "fit it to: worker.actor.max_tokens_per_pack"),
    ],
)
def test_speed_keys_without_effect_are_noted(load, caplog, overrides, gpus, note):
    load(*(f"worker.{override}" for override in overrides), gpus=gpus)
    assert note in caplog.text


PARTIAL = "algorithm.partial_rollout.enable=true"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([PARTIAL, "worker.hybrid_engine=false"], "synchronizer.sync_offset"),
        ([PARTIAL, "worker.agent.workflow=reward.py:f"], "cannot be paused"),
        ([PARTIAL, "algorithm.partial_rollout={max_age: 1, oversampling: 3}"], "too old to train on"),
        (["algorithm={adv_estimator: gae, skip_tied: {enable: true}}"], "algorithm.skip_tied.enable"),
        (["algorithm={adv_estimator: webrl, old_log_probs: engine}"], "algorithm.old_log_probs"),
        (["algorithm.ratio_mask_high=0.9"], "at least 1"),
        (["worker.rollout.engine_kwargs.logprobs_mode=raw_logits"], "engine_kwargs.logprobs_mode: cannot be set"),
    ],
)
def test_rollout_options_that_cannot_work_are_refused(load, overrides, message):
    assert message in mistakes(load, *overrides)


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        (["algorithm.partial_rollout.max_age=2"], "algorithm.partial_rollout.max_age"),
        (["algorithm.skip_tied.retry_chance=0.5"], "algorithm.skip_tied.retry_chance"),
        (["algorithm={old_log_probs: engine, importance_correction: true}"], "algorithm.importance_correction"),
        (["worker.rollout={name: transformers, engine_kwargs: {max_num_seqs: 8}}"], "worker.rollout.engine_kwargs"),
    ],
)
def test_rollout_options_without_effect_are_noted(load, caplog, overrides, key):
    load(*overrides)
    assert any(line.startswith("No effect") and key in line for line in caplog.messages)
