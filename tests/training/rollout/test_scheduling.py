"""The sampler's decisions, on replayed response lengths. `test_passes.py` runs it on a real engine."""

import itertools
import math
import threading
from concurrent.futures import Future

import numpy as np
import pytest
from benchmark.cost.replay import Replay, Workload

from easyr1.seeds import derive_seed
from easyr1.training.rollout.keep import KeepRate
from tests.support.prompts import config_for

FILTER, PARTIAL = "algorithm.online_filtering=true", "algorithm.partial_rollout.enable=true"
HEAVY_TAILED = Workload(prompt_tokens=20, mean_response=40)
LIMIT = 256


def replay(*overrides, workload=HEAVY_TAILED, **options):
    sizes = f"data={{rollout_batch_size: 8, max_response_length: {LIMIT}, shuffle: false}}"
    return Replay(config_for(".", sizes, "worker.rollout.n=4", *overrides), workload, **options)


def run(replayed, steps):
    """Each step's groups, and each metric's series."""
    groups, metrics = zip(*(replayed.step(step) for step in range(1, steps + 1)), strict=True)
    return groups, {name: np.array([step[name] for step in metrics]) for name in metrics[0]}


def lengths_of(row):
    """Without shuffling, a row's number is its draw's."""
    seed = derive_seed(1, row, f"train/{row}")
    return [min(HEAVY_TAILED.length(row, seed + index), LIMIT) for index in range(4)]


def summary(groups):
    return [(group.task.answer, [len(episode.turns[0].ids) for episode in group.episodes]) for group in groups]


@pytest.mark.parametrize(
    ("overrides", "cache_tokens"),
    [
        ([], math.inf),
        (["trainer.n_gpus_per_node=3"], math.inf),
        (["trainer.n_gpus_per_node=2"], 600),
        (["data.mini_rollout_batch_size=3"], math.inf),
        (["worker.rollout.max_num_batched_tokens=50", "worker.reward.num_cpus=4"], math.inf),
    ],
)
def test_the_batch_is_the_first_groups_kept_in_the_order_drawn_and_no_row_is_lost(overrides, cache_tokens):
    steps, _ = run(replay(FILTER, *overrides, workload=Workload(20, 40, cache_tokens=cache_tokens)), 6)
    kept = itertools.islice(filter(HEAVY_TAILED.is_kept, itertools.count()), 6 * 8)
    assert [len(groups) for groups in steps] == [8] * 6
    assert summary(itertools.chain(*steps)) == [(row, lengths_of(row)) for row in kept]


@pytest.mark.parametrize("workers", [1, 2])
def test_a_filtered_step_waits_for_one_longest_response(workers):
    steps, metrics = run(replay(FILTER, f"trainer.n_gpus_per_node={workers}"), 40)
    ends = [0, *(groups[-1].task.answer + 1 for groups in steps)]
    longest = [max(max(lengths_of(row)) for row in range(*rows)) for rows in itertools.pairwise(ends)]
    assert sum(longest) <= metrics["perf/generation_passes"].sum() <= 1.25 * sum(longest)
    needed = sum(sum(lengths_of(row)) for row in range(ends[-1]))
    assert metrics["perf/generated_tokens"].sum() - metrics["perf/aborted_tokens"].sum() == needed


def test_without_filtering_nothing_is_generated_in_vain():
    steps, metrics = run(replay(), 3)
    assert not metrics["perf/aborted_tokens"].any()
    for groups, passes, tail in zip(steps, metrics["perf/generation_passes"], metrics["perf/tail_share"], strict=True):
        lengths = sorted(length for _, own in summary(groups) for length in own)
        assert passes == lengths[-1]
        assert tail == pytest.approx(1 - lengths[-4] / passes)  # 3 of the 32 responses are under a tenth


def test_a_full_engine_gets_no_lookahead():
    def wasted(cache_tokens):
        _, metrics = run(replay(FILTER, workload=Workload(20, 40, cache_tokens=cache_tokens)), 20)
        return metrics["perf/aborted_tokens"].sum() / metrics["perf/generated_tokens"].sum()

    assert wasted(700) < 0.15 < 0.3 < wasted(math.inf)


@pytest.mark.parametrize(("groups", "rate"), [(8, 0.4), (1, 0.1), (512, 0.4), (8, 0.9)])
def test_a_well_known_rate_needs_the_binomials_number_of_draws(groups, rate):
    def chance(draws):
        log_terms = (
            math.log(math.comb(draws, kept)) + kept * math.log(rate) + (draws - kept) * math.log(1 - rate)
            for kept in range(groups)
        )
        return 1 - sum(map(math.exp, log_terms))

    draws = KeepRate(rate, draws=1e9).draws_needed(groups, 0.99)
    assert chance(draws) >= 0.99 and (draws == groups or chance(draws - 1) < 0.99)


def test_the_estimated_rate_fills_99_batches_in_100():
    needed, rate, started = 8 + np.random.default_rng(0).negative_binomial(8, 0.4, 3000), KeepRate(), []
    for draws in needed:
        started.append(rate.draws_needed(8, 0.99))
        rate = rate.after_step(8, draws)
    assert np.mean(needed <= started) >= 0.99
    assert np.mean(started) < 1.2 * np.quantile(needed, 0.99)  # the price of allowing for a rate that drifts


@pytest.mark.parametrize("overrides", [[], [FILTER], [FILTER, PARTIAL, "trainer.n_gpus_per_node=2"]])
def test_a_slow_reward_changes_no_call_and_no_count(overrides):
    prompt, slow = replay(*overrides), replay(*overrides)
    submit, rng = slow.rewards.submit, np.random.default_rng(0)

    def late(*arguments):
        future, scores = Future(), submit(*arguments).result()
        future.set_running_or_notify_cancel()
        threading.Timer(rng.uniform(0, 0.02), future.set_result, [scores]).start()
        return future

    slow.rewards.submit = late
    np.testing.assert_equal(run(slow, 3)[1], run(prompt, 3)[1])
    assert slow.rewards.calls == prompt.rewards.calls


def test_scoring_keeps_up_with_generation_in_few_calls():
    replayed = replay("data.rollout_batch_size=64")
    _, metrics = replayed.step(1)
    calls = replayed.rewards.calls
    assert sorted(row for rows, _ in calls for row in rows) == list(range(64))
    longest = max(max(lengths_of(row)) for row in range(64))
    assert all(max(lengths_of(row)) == longest for rows, when in calls if when == metrics["seconds"] for row in rows)
    assert len(calls) <= 64 // 16 + 5 and max(len(rows) for rows, _ in calls) == 16


@pytest.mark.parametrize("overrides", [[], [FILTER], ["algorithm.partial_rollout.max_age=1"]])
def test_partial_rollouts_train_on_every_draw_once_and_whole_within_the_age_limit(overrides):
    replayed = replay(PARTIAL, *overrides)
    steps, metrics = run(replayed, 30)
    trained = dict(summary(itertools.chain(*steps)))
    owed = {draw.number for draw in replayed.sampler.carried}
    rows = [row for row in range(replayed.sampler.position) if row not in owed]
    assert len(trained) == 30 * 8 and sorted(trained) == [
        r for r in rows if FILTER not in overrides or HEAVY_TAILED.is_kept(r)
    ]
    assert all(lengths == lengths_of(row) for row, lengths in trained.items())
    assert 0 < metrics["rollout/staleness_max"].max() <= replayed.sampler.settings.max_age


@pytest.mark.parametrize("overrides", [[], [FILTER]])
def test_partial_rollouts_halve_the_passes(overrides):
    whole, partial = (run(replay(*overrides, *more), 30)[1]["perf/generation_passes"] for more in ([], [PARTIAL]))
    assert partial.sum() <= 0.5 * whole.sum()


def test_tied_prompts_are_skipped_and_sometimes_tried_again():
    workload = Workload(20, 10, keep_rate=0.5)
    replayed = replay("algorithm.skip_tied.enable=true", workload=workload, rows=40)
    steps, metrics = run(replayed, 150)
    visits = np.bincount([group.task.answer for groups in steps for group in groups], minlength=40)
    useful, epochs = np.array([workload.is_kept(row) for row in range(40)]), replayed.sampler.position / 40
    assert abs(visits[useful] - epochs).max() < 1
    # The first visit, one after 4 epochs on average, one after 16 more, and then one in 20.
    assert visits[~useful].mean() == pytest.approx(3 + (epochs - 21) / 20, abs=1)
    assert metrics["rollout/skipped_prompts"].sum() == replayed.sampler.position - 150 * 8


def test_a_full_engine_has_a_bounded_queue():
    replayed, queued = (
        replay(FILTER, "data.rollout_batch_size=64", workload=Workload(20, 10, keep_rate=0.1, cache_tokens=600)),
        [],
    )
    [engine] = replayed.executor.engines
    submit = engine.submit
    engine.submit = lambda request: submit(request) or queued.append(len(engine.waiting))
    run(replayed, 2)
    assert max(queued) == 2 * 64


def test_a_batch_in_turns_learns_the_size_of_a_group_within_its_first_step():
    _, metrics = run(replay("data.train_batch_size=256", "trainer.max_steps=2"), 1)
    assert metrics["perf/generation_passes"][0] <= 2 * LIMIT


def test_with_one_group_a_call_no_call_depends_on_the_layout():
    replayed = replay("worker.reward.groups_per_call=1", "trainer.n_gpus_per_node=2")
    replayed.step(1)
    assert sorted(rows for rows, _ in replayed.rewards.calls) == [[row] for row in range(8)]
