"""The loss terms, and their independence of the split into micro-batches."""

import numpy as np
import pytest
import torch

from easyr1.config.schema import LOSSES
from easyr1.records import MiniBatch, branches_of
from tests.support import oracle
from tests.support.prompts import (
    assert_same_gradients,
    gradients_of,
    learner_for,
    log_probs_of,
    mixed_trunks,
)

SPLITS = [
    ["worker.actor.dynamic_batching=false", "worker.actor.micro_batch_size_per_device_for_update=1"],
    ["worker.actor.dynamic_batching=false", "worker.actor.micro_batch_size_per_device_for_update=2"],
    [],
]


def off_policy_trunks(learner):
    """Responses of 2 and 60 tokens, with old log-probs far enough away for the clips to bind."""
    trunks = mixed_trunks(learner.policy.format, [[], []], lengths=(2, 60, 9))
    rng = np.random.default_rng(1)
    for branch, scores in zip(branches_of(trunks), learner.compute_log_probs(trunks, "actor"), strict=True):
        noise = rng.normal(0, 0.4, (3, len(branch.ids))).astype(np.float32)
        branch.old_log_probs, branch.ref_log_probs = scores.log_probs + noise[:2]
        branch.engine_gap = 2 * noise[2]
    return trunks


@pytest.mark.parametrize("mode", ["token", "seq", "constant"])
@pytest.mark.parametrize("loss", LOSSES)
def test_the_gradient_does_not_depend_on_the_split(tiny_model, loss, mode):
    settings = [f"worker.actor.loss_type={loss}", f"worker.actor.loss_avg_mode={mode}"]
    learners = [learner_for(tiny_model("llama"), *settings, *split) for split in SPLITS]
    trunks = off_policy_trunks(learners[0])
    one, two, dynamic = (gradients_of(learner, trunks)[1] for learner in learners)
    assert_same_gradients(one, dynamic)
    assert_same_gradients(two, dynamic)


KL_FORMS = {
    "kl": lambda u: u,
    "abs": torch.abs,
    "mse": lambda u: u**2 / 2,
    "low_var_kl": lambda u: torch.exp(-u) + u - 1,
    "full": None,
}


@pytest.mark.parametrize("form", KL_FORMS)
@pytest.mark.parametrize("packed", [True, False])
def test_clip_kl_entropy_and_importance_weights_together(tiny_model, form, packed):
    folder = tiny_model("llama")
    learner = learner_for(
        folder,
        *("algorithm.disable_kl=false", "algorithm.use_kl_loss=true", f"algorithm.kl_penalty={form}"),
        *("algorithm.kl_coef=0.3", "algorithm.entropy_coef=0.2", "algorithm.importance_correction=true"),
        *(
            "worker.actor.loss_avg_mode=seq",
            "worker.actor.max_tokens_per_pack=90",
            f"worker.actor.padding_free={packed}",
        ),
    )
    (model, processor), (reference, _) = oracle.load(folder), oracle.load(folder)
    for each in (learner.reference.model, reference):
        each.model.norm.weight.data *= 1.3
    trunks = off_policy_trunks(learner)

    losses = []
    for trunk in trunks:
        for branch in trunk.branches:
            every = oracle.response_distribution(model, processor, trunk.prompt, branch.ids)
            sampled = every[range(len(branch.ids)), branch.ids]
            ratio, advantage = (sampled - torch.tensor(branch.old_log_probs)).exp(), float(branch.advantages[0])
            loss = torch.maximum(-advantage * ratio, -advantage * ratio.clamp(0.8, 1.3))
            loss = loss.clamp(max=-3 * advantage) if advantage < 0 else loss
            if form == "full":
                theirs = oracle.response_distribution(reference, processor, trunk.prompt, branch.ids).detach()
                kl = (every.exp() * (every - theirs)).sum(-1)
            else:
                kl = KL_FORMS[form](sampled - torch.tensor(branch.ref_log_probs))
            entropy = torch.distributions.Categorical(logits=every).entropy()
            losses.append((loss * torch.tensor(branch.engine_gap).exp().clamp(max=2) + 0.3 * kl - 0.2 * entropy).mean())
    torch.stack(losses).mean().backward()
    assert_same_gradients(gradients_of(learner, trunks)[1], {name: p.grad for name, p in model.named_parameters()})


def test_a_non_finite_gradient_leaves_the_weights_alone(tiny_model):
    learner = learner_for(tiny_model("llama"))
    trunks = mixed_trunks(learner.policy.format, [[]])
    before = log_probs_of(learner.compute_log_probs(trunks, "actor"))
    trunks[0].branches[1].advantages[0] = np.nan
    assert np.isnan(learner.update(MiniBatch.of(trunks), lr=0.1).grad_norm)
    assert torch.equal(log_probs_of(learner.compute_log_probs(trunks, "actor")), before)


def test_the_optimizer_steps_even_with_nothing_to_compute(tiny_model):
    learner = learner_for(tiny_model("llama"))
    assert learner.update(MiniBatch([], total_tokens=27, total_responses=3), lr=0.1).grad_norm == 0
    assert {float(state["step"]) for state in learner.optimizer.state.values()} == {1}
