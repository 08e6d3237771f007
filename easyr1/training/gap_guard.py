"""The gap guard: it stops a run whose engine and learner no longer compute the same policy."""

from collections.abc import Callable, Mapping

import numpy as np

from easyr1.cluster.workers import Workers
from easyr1.messages import UserError
from easyr1.methods.batch import Batch, select_branches

PATIENCE = 3  # steps
GAP_PER_STALE_STEP = 0.2  # allowed without measuring
DRIFT_MARGIN = 3  # earlier updates may have moved the policy further than the latest


class GapGuard:
    """Counts the steps in a row whose mean gap between the two sides' log-probs was over the limit."""

    def __init__(self, limit: float) -> None:
        self.limit = limit
        self.strikes = 0
        self.gap = 0.0

    def observe(self, metrics: Mapping[str, float], drift: Callable[[], float]) -> None:
        """Stale samples may differ by as much as the policy has moved since. `drift` measures the latest move."""
        self.gap, age = metrics["rollout/logprob_gap_mean"], metrics.get("rollout/staleness_mean", 0)
        if "rollout/fresh_logprob_gap_mean" in metrics:  # the tokens from the present weights need no allowance
            self.gap, age = metrics["rollout/fresh_logprob_gap_mean"], 0
        excess = self.gap - self.limit
        acceptable = excess <= GAP_PER_STALE_STEP * age or (age > 0 and excess <= DRIFT_MARGIN * drift() * age)
        self.strikes = 0 if acceptable else self.strikes + 1

    def check(self) -> None:
        if self.strikes >= PATIENCE:
            raise UserError(
                f"The engine's and the learner's log-probs have differed by more than worker.rollout.max_logprob_gap="
                f"{self.limit} for {self.strikes} steps (now {self.gap:.3g} on average), so the gradients belong to "
                "another policy than the samples. Likely causes: weights that did not reach the engine; versions of "
                "the engine and of transformers that treat media differently; worker.rollout.dtype; or an "
                "override_config that only one of them applies. Try worker.rollout.name=transformers. Or raise the "
                "limit, if the gap is expected."
            )


def policy_drift(workers: Workers, batch: Batch) -> float:
    """The mean change that this step made to the log-probs of one prompt's responses. It costs a small pass."""
    trunk = select_branches(batch.trunks, lambda branch: branch.old_log_probs is not None)[0]
    scores = workers.compute_log_probs([trunk], "actor")
    changes = [now.log_probs - branch.old_log_probs for branch, now in zip(trunk.branches, scores, strict=True)]
    return float(np.abs(np.concatenate(changes)).mean())
