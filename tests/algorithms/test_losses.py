import pytest
import torch
from torch.testing import assert_close

from easyr1.algorithms.losses import LossInputs, make_loss
from easyr1.config.schema import LOSSES, ActorConfig
from easyr1.learner.loss import token_weight
from easyr1.messages import UserError
from easyr1.plugins import Script


def inputs(log_probs, old_log_probs, advantages, lengths):
    lengths = torch.tensor(lengths)
    return LossInputs(log_probs, old_log_probs, advantages, torch.repeat_interleave(lengths), lengths)


def worked(advantages, ratios=(4, 0.5)):
    log_probs = torch.full((2,), -1.0, requires_grad=True)
    return inputs(log_probs, -1 - torch.tensor(ratios).log(), torch.tensor(advantages, dtype=torch.float32), [2])


def loss(name):
    return make_loss(ActorConfig(loss_type=name), None)


def gradient(name, batch):
    return torch.autograd.grad(loss(name)(batch).loss.sum(), batch.log_probs)[0].tolist()


def user_loss(tmp_path, result):
    (tmp_path / "mine.py").write_text(f"def loss(x): return {result}")
    spec = f"{tmp_path / 'mine.py'}:loss"
    return make_loss(ActorConfig(loss_type=spec), Script.read(spec, "worker.actor.loss_type"))


@pytest.mark.parametrize(
    ("name", "positive", "negative"),
    [
        ("default", [-1.3, -0.5], [3, 0.8]),
        ("gspo", [-1.3, -1.3], [1.4142, 1.4142]),
        ("gspo_token", [-1.3, -1.3], [1.4142, 1.4142]),
        ("cispo", [1.3, 0.8], [-1.3, -0.8]),
        ("sapo", [-3.8103, -1.5102], [3.6530, 1.4159]),
    ],
)
def test_worked_values(name, positive, negative):
    assert loss(name)(worked([1, 1])).loss.tolist() == pytest.approx(positive, abs=1e-4)
    assert loss(name)(worked([-1, -1])).loss.tolist() == pytest.approx(negative, abs=1e-4)


@pytest.mark.parametrize(
    ("name", "advantages", "expected"),
    [
        ("default", [1, 1], [0, -0.5]),
        ("default", [-1, -1], [0, 0]),
        ("gspo", [1, 1], [0, 0]),
        ("gspo", [-1, -3], [2 * 2**0.5, 2 * 2**0.5]),  # the tokens share what flows through their mean
        ("gspo_token", [-1, -3], [2**0.5, 3 * 2**0.5]),
        ("cispo", [1, 1], [-1.3, -0.8]),  # a clipped token still learns
        ("sapo", [1, 1], [-0.72283, -0.47001]),  # -4 s (1 - s) r, with s = sigmoid(r - 1)
    ],
)
def test_gradients_worked_by_hand(name, advantages, expected):
    assert gradient(name, worked(advantages)) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", LOSSES)
def test_on_policy_every_loss_is_the_policy_gradient(name):
    assert gradient(name, worked([-2, -2], ratios=(1.0, 1.0))) == pytest.approx([2, 2])


@pytest.mark.parametrize("name", LOSSES)
def test_zero_advantage_gives_no_loss_and_extreme_ratios_stay_finite(name):
    log_probs = torch.tensor([-1.0, -500, -1, -500, -1], requires_grad=True)
    batch = inputs(log_probs, torch.tensor([-500.0, -1, -500, -1, -500]), torch.tensor([1.0, 1, -1, -1, 0]), [1] * 5)
    values, gradients = loss(name)(batch).loss, torch.tensor(gradient(name, batch))
    assert values.isfinite().all() and gradients.isfinite().all()
    assert values[-1] == 0 and gradients[-1] == 0


def test_clip_shares():
    for advantages, higher, lower in [([1, 1], [1, 0], [0, 0]), ([-1, -1], [0, 1], [1, 0])]:
        metrics = {key: value.tolist() for key, value in loss("default")(worked(advantages)).metrics.items()}
        assert metrics == {"pg_clipfrac_higher": higher, "pg_clipfrac_lower": lower}


@pytest.mark.parametrize("name", LOSSES)
def test_no_loss_reads_a_value_back_from_the_device(name):
    tokens = torch.empty(5, device="meta")
    batch = LossInputs(tokens, tokens, tokens, tokens.long(), torch.empty(2, dtype=torch.long, device="meta"))
    assert loss(name)(batch).loss.shape == (5,)


@pytest.mark.parametrize(("mode", "expected"), [("token", 3), ("seq", 4), ("constant", 0.6)])
def test_averaging_worked_values(mode, expected):
    total = sum(token_weight(mode, len(losses), 4, 2, 10) * sum(losses) for losses in ([1, 2, 3], [6]))
    assert total == pytest.approx(expected)


@pytest.mark.parametrize("mode", ["token", "seq", "constant"])
@pytest.mark.parametrize("name", LOSSES)
def test_the_gradient_is_independent_of_the_micro_batch_split(name, mode):
    torch.manual_seed(0)
    lengths = [2, 60, 1, 17]
    log_probs = (-torch.rand(80, dtype=torch.float64)).requires_grad_()
    columns = [log_probs, log_probs.detach() + 0.4 * torch.randn(80), torch.randn(80, dtype=torch.float64)]

    def accumulated(split):
        total = 0
        for members in split:
            sizes = [lengths[index] for index in members]
            batch = inputs(*(torch.cat([c.split(lengths)[index] for index in members]) for c in columns), sizes)
            weights = torch.tensor([token_weight(mode, size, 80, 4, 64) for size in sizes])[batch.sequence_index]
            total += (weights * loss(name)(batch).loss).sum()
        return total, torch.autograd.grad(total, log_probs)[0]

    whole = accumulated([[0, 1, 2, 3]])
    assert whole[1].abs().sum() > 0
    assert_close(accumulated([[0], [1], [2], [3]]), whole)
    assert_close(accumulated([[3, 0], [2, 1]]), whole)


def test_a_user_loss_with_or_without_metrics(tmp_path):
    assert user_loss(tmp_path, "-x.advantages * x.log_probs")(worked([1, 2])).loss.tolist() == [1, 2]
    result = user_loss(tmp_path, "x.log_probs, {'up': x.log_ratio > 0}")(worked([1, 2]))
    assert result.metrics["up"].tolist() == [1.0, 0.0]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ("x.log_probs.mean()", r"has shape \[\].*one value per token"),
        ("None", "is a NoneType"),
        ("x.log_probs.detach()", "no gradient"),
        ("x.log_probs, {'m': 1.0}", "metric 'm' is a float"),
        ("x.log_probs, x.log_probs", "dict of metrics"),
    ],
)
def test_a_bad_user_loss_names_the_key(tmp_path, result, message):
    with pytest.raises(UserError, match=rf"worker\.actor\.loss_type .*{message}"):
        user_loss(tmp_path, result)(worked([1, 1]))
