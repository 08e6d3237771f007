"""Configs as older EasyR1, its forks and verl write them, and as people combine and type them."""

import pytest
import yaml

from easyr1.config.credentials import HIDDEN, scrubbed_argument, without_secrets
from easyr1.config.fields import leaves
from easyr1.config.load import load_config
from easyr1.config.other_names import EQUIVALENTS, RENAMED
from easyr1.config.schema import Config
from easyr1.messages import UserError

KEYS = {key for key, _, _ in leaves(Config())}
BASE = """\
data: {train_files: train.jsonl, rollout_batch_size: 4}
algorithm: {disable_kl: true}
worker:
  actor: {global_batch_size: 4, model: {model_path: org/model}}
  rollout: {n: 2}
  reward: {reward_function: reward.py}
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Each text becomes a file, after the base."""
    monkeypatch.chdir(tmp_path)
    for name in ("train.jsonl", "reward.py"):
        (tmp_path / name).touch()

    def loader(*arguments, base=BASE):
        files = [base, *(text for text in arguments if text.endswith("\n"))]
        for number, text in enumerate(files):
            (tmp_path / f"{number}.yaml").write_text(text)
        overrides = [text for text in arguments if not text.endswith("\n")]
        return load_config([*(f"config={number}.yaml" for number in range(len(files))), *overrides])

    return loader


def test_files_are_merged_in_order_and_paths_start_from_their_own(load, tmp_path):
    config = load("worker: {rollout: {n: 3, seed: 7}}\n", "worker: {rollout: {n: 4}}\n", "data.seed=5")
    assert (config.worker.rollout.n, config.worker.rollout.seed, config.data.seed) == (4, 7, 5)
    for name, text in (("a", "data: {format_prompt: p.jinja}"), ("b", "data: {seed: 2}")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "p.jinja").touch()
        (tmp_path / name / "c.yaml").write_text(text)
    assert load("config=a/c.yaml", "config=b/c.yaml").data.format_prompt == "a/p.jinja"


def test_a_path_with_two_meanings_is_named(load, tmp_path, caplog):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/reward.py").write_text("# another")
    (tmp_path / "a/c.yaml").write_text("worker: {reward: {reward_function: reward.py}}")
    assert load("config=a/c.yaml").worker.reward.reward_function == "reward.py:main"
    assert f"and not {tmp_path}/a/reward.py" in caplog.text


@pytest.mark.parametrize("typed", ["1.10", "007", "1e-5", "1_000", "0x1F", "12:30", "no"])
def test_text_keys_keep_what_was_typed(load, typed):
    for given in (f"trainer:\n  experiment_name: {typed}\n", f"trainer.experiment_name={typed}"):
        assert load(given).run_folder == f"checkpoints/easy_r1/{typed}"


def test_lists_and_set_names_keep_what_was_typed(load, tmp_path):
    (tmp_path / "1.10").mkdir()
    for given in (
        ["data: {train_files: [1.10], val_files: {2.50: 1.10}}\n"],
        ["data.train_files=1.10", "data.val_files={2.50: 1.10}"],
    ):
        data = load(*given).data
        assert (data.train_files, data.val_files) == (["1.10"], {"2.50": "1.10"})


def test_the_keys_of_easyr1_0_3_0(load):
    old = BASE.replace("reward_function: reward.py", "reward_type: function, score_function: 'reward.py:f'")
    old = old.replace("global_batch_size", "ulysses_sequence_parallel_size: 1, global_batch_size")
    config = load("trainer: {total_episodes: 3}\n", "worker.reward.score_function_kwargs.w=2", base=old)
    reward = config.worker.reward
    assert (reward.reward_type, reward.reward_function, reward.reward_function_kwargs) == (
        "sequential",
        "reward.py:f",
        {"w": 2},
    )
    assert config.trainer.total_epochs == 3
    assert load("trainer: {total_epochs: 3}\n", "trainer.total_episodes=5").trainer.total_epochs == 5
    with pytest.raises(UserError, match=r"old name of trainer\.total_epochs, which has another value"):
        load("trainer: {total_episodes: 3, total_epochs: 4}\n")


@pytest.mark.parametrize(
    ("override", "advice"),
    [
        ("trainer.test_freq=5", "Here it is trainer.val_freq."),
        ("actor_rollout_ref.actor.ppo_mini_batch_size=8", "Here it is worker.actor.global_batch_size."),
        ("actor_rollout_ref.actor.optim.lr=1e-6", "Here it is worker.actor.optim.lr."),
        ("actor_rollout_ref.rollout.val_kwargs.n=4", "Here it is worker.rollout.val_override_config.n."),
        ("actor_rollout_ref.rollout.free_cache_engine=true", "It has no equivalent"),
        ("algorithm.kl_ctrl.kl_coef=0.1", "Here it is algorithm.kl_coef."),
        ("worker.reward.score_function=math", "reward_functions/math.py:compute_score"),
    ],
)
def test_other_keys_name_our_equivalent(load, override, advice):
    with pytest.raises(UserError) as raised:
        load(override)
    assert advice in str(raised.value) and "1 mistake" in str(raised.value)


def test_every_equivalent_exists():
    assert {*RENAMED.values()} <= KEYS and not KEYS & {*RENAMED, *EQUIVALENTS}
    assert {advice.split()[0].split("=")[0].rstrip(",:") for advice in EQUIVALENTS.values()} <= KEYS


def test_curly_quotes(load):
    assert load("data:\n  format_prompt: \u201c\u201d\n").data.format_prompt is None
    with pytest.raises(UserError, match="Its quotes are curly"):
        load("data:\n  format_prompt: \u201cp.jinja\u201d\n")


@pytest.mark.parametrize(
    ("overrides", "warning"),
    [
        (
            ["worker.actor.optim={lr_warmup_ratio: 0.1, lr_warmup_steps: 3}"],
            "is set: worker.actor.optim.lr_warmup_ratio",
        ),
        (["worker.actor.model.vision_cache_gb=1"], "is false: worker.actor.model.vision_cache_gb"),
        (["worker.rollout.val_override_config.n=1"], "is empty: worker.rollout.val_override_config.n"),
        (["trainer={max_steps: 3, total_epochs: 2}"], "is set: trainer.total_epochs"),
        (["algorithm.adv_estimator=gae", "worker.critic.model.lora.alpha=8"], "is 0: worker.critic.model.lora.alpha"),
        (["algorithm={disable_kl: false, use_kl_loss: true, kl_penalty: kl}"], "kl_penalty=low_var_kl"),
        (["algorithm={disable_kl: false, use_kl_loss: false}"], "scales KL noise up"),
        (["algorithm.disable_kl=false"], ""),
        (["data.train_batch_size=8", "trainer.max_steps=1"], "verl's key of that name is data.rollout_batch_size"),
        (["algorithm={disable_kl: false, use_kl_loss: true, kl_penalty: low_var_kl}"], ""),
        (["algorithm={disable_kl: false, adv_estimator: rloo}"], ""),
        (["worker.actor.model={vision_cache_gb: 1, freeze_vision_tower: true}"], ""),
    ],
)
def test_warnings_about_settings(load, caplog, overrides, warning):
    load(*overrides)
    assert len(caplog.messages) == bool(warning) and warning in caplog.text


@pytest.mark.parametrize(
    "kwargs",
    [
        "{judges: [{api_key: SWORDFISH}]}",
        "{password: 73737373}",
        "{api_keys: [SWORDFISH, SWORDFISH]}",
        "{clientSecret: SWORDFISH, OPENAI_API_KEY_2: SWORDFISH, hf-token: SWORDFISH}",
        "{credentials: {user: SWORDFISH}}",
        "{headers: {X-Api-Key: SWORDFISH, Cookie: SWORDFISH}}",
        "{headers: [[Authorization, SWORDFISH]], more: ['Authorization: Bearer SWORDFISH']}",
        "{url: 'https://me:SWORDFISH@example.com/v1'}",
        "{url: 'https://example.com/v1?x=1&key=SWORDFISH'}",
        """{client: '{"api_key": "SWORDFISH"}'}""",
        "{command: [judge, --api-key, SWORDFISH], line: judge --token SWORDFISH}",
        "{keys: [SWORDFISH], judge_tokens: [SWORDFISH], access_token_judge: SWORDFISH}",
        "{headers: ['Authorization: Token SWORDFISH', 'Cookie: a=1; s=SWORDFISH', {name: Cookie, value: SWORDFISH}]}",
        "{a: 'https://u:p@SWORDFISH@host', b: 'postgres://u:a/SWORDFISH@host', c: 'curl -u me:SWORDFISH'}",
        "{judge: sk-SWORDFISH0123456789}",
        "{judge: from-the-environment-SWORDFISH}",
    ],
)
def test_no_credential_is_recorded(kwargs, monkeypatch):
    monkeypatch.setenv("JUDGE_TOKEN", "from-the-environment-SWORDFISH")
    key = "worker.reward.reward_function_kwargs"
    shown = [without_secrets({key: yaml.safe_load(kwargs)}), scrubbed_argument(f"{key}={kwargs}")]
    shown.append(scrubbed_argument(f"worker={{agent: {{kwargs: {kwargs}}}}}"))
    assert all(HIDDEN in str(text) and "SWORDFISH" not in str(text) and "7373" not in str(text) for text in shown)


def test_what_is_no_credential_stays(monkeypatch):
    monkeypatch.setenv("PROMPT_KEY", "localhost")
    kwargs = {"max_token": 5, "api_key_env": "KEY", "url": "http://localhost:8000/v1", "rubric": "The key point."}
    settings = {"data": {"answer_key": "answer", "train_files": ["org/name@train"]}, "agent": {"kwargs": kwargs}}
    assert without_secrets(settings) == settings
    for argument in ("data.answer_key=answer", "worker.agent.kwargs.max_tokens=5", "config=a.yaml"):
        assert scrubbed_argument(argument) == argument
