import shutil

import numpy as np
import pytest
import torch

from easyr1.messages import UserError
from tests.support import oracle
from tests.support.prompts import assert_same_gradients, config_for, gradients_of, mixed_trunks, ppo_critic
from tests.support.runs import MIXED_ROWS, assert_identical

pytestmark = pytest.mark.slow

PPO = ["algorithm.adv_estimator=gae", "worker.critic.optim.lr=1e-3"]


@pytest.mark.parametrize("padding_free", [True, False])
@pytest.mark.parametrize("family", ["llama", "qwen3_vl"])
def test_values_and_gradients_are_those_of_transformers_with_a_linear_head(tiny_model, family, padding_free):
    config = config_for(tiny_model(family), *PPO, f"worker.critic={{padding_free: {padding_free}, max_grad_norm: 1e9}}")
    critic = ppo_critic(config)
    model, processor = oracle.load(tiny_model(family))
    model.lm_head = torch.nn.Linear(128, 1, bias=False)
    critic.policy.model.lm_head.weight.data.copy_(model.lm_head.weight)

    trunks, rng, values = mixed_trunks(critic.policy.format), np.random.default_rng(0), []
    for trunk in trunks:
        for branch in trunk.branches:
            values.append(oracle.response_logits(model, processor, trunk.prompt, branch.ids)[:, 0])
            branch.values, branch.returns = values[-1].detach().numpy(), rng.random(len(branch.ids), np.float32)
    returns = torch.tensor(np.concatenate([branch.returns for trunk in trunks for branch in trunk.branches]))
    ((torch.cat(values) - returns).square().mean() / 2).backward()
    ours, gradients = gradients_of(critic, trunks)
    assert (ours - torch.cat(values)).abs().max() < 1e-4
    assert_same_gradients(gradients, {name: each.grad for name, each in model.named_parameters()})


def test_reward_and_explained_variance_rise(project):
    """It stops short of a reward of 1, where no variance is left to explain."""
    settings = ["worker.critic.global_batch_size=1", "worker.rollout.n=8", "worker.actor.optim.lr=3e-4"]
    run = project().train(*PPO, *settings, "trainer.max_steps=20")
    rewards, explained = run.series("reward/overall"), run.series("critic/vf_explained_var")
    assert np.mean(rewards[-3:]) > np.mean(rewards[:3]) + 0.2
    assert explained[0] < 0.01 and np.mean(explained[-4:]) > 0.1


def test_warm_up_and_exact_resume(project, caplog):
    folder = project("qwen2_5_vl", rows=MIXED_ROWS)
    settings = [*PPO, "trainer.critic_warmup=2", "trainer.max_steps=3", "trainer.save_freq=1"]
    settings += ["algorithm.disable_kl=false", "worker.critic.global_batch_size=2"]
    whole = folder.train(*settings, name="whole")
    assert ["actor/grad_norm" in line for line in whole.log] == [False, True, True]
    assert min(whole.series("critic/grad_norm")) > 0
    moved = shutil.copytree(whole.folder, folder.folder / "run")
    for step in (2, 3):
        shutil.rmtree(moved / f"global_step_{step}")
    assert_identical(folder.train(*settings), whole)
    assert "critic" in caplog.text and "Restarting" not in caplog.text


def test_a_critic_can_join_a_run_and_have_an_adapter(project, caplog):
    folder = project()
    folder.train()
    run = folder.train(*PPO, "worker.critic.model.lora.rank=4", "trainer.max_steps=4")
    assert "Restarting: critic" in caplog.text
    weights = {name: each for name, each in run.tensors(role="critic").items() if name.startswith("model.")}
    assert weights.pop("model.lm_head.weight").any() and all(".lora_" in name for name in weights)


def test_a_critic_of_another_family_is_refused(project, tiny_model):
    with pytest.raises(UserError, match="does not turn text and media into the same tokens"):
        project().train(*PPO, f"worker.critic.model.model_path={tiny_model('qwen2_vl')}")
