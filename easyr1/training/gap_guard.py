"""Stops a run whose engine and learner no longer compute the same policy."""

from collections.abc import Callable, Mapping
from typing import Any

from easyr1.messages import UserError

PATIENCE = 3  # steps
GAP_PER_STALE_STEP = 0.2  # allowed without measuring
DRIFT_MARGIN = 3  # earlier updates may have moved the policy further than the latest


class GapGuard:
    def __init__(self, limit: float) -> None:
        self.limit = limit
        self.strikes = 0
        self.gap = 0.0

    def observe(self, metrics: Mapping[str, float], drift: Callable[[], float]) -> None:
        """Stale samples may differ by as much as the policy has moved since. `drift` measures the latest move."""
        self.gap, age = metrics["rollout/logprob_gap_mean"], metrics.get("rollout/staleness_mean", 0)
        excess = self.gap - self.limit
        sound = excess <= GAP_PER_STALE_STEP * age or (age > 0 and excess <= DRIFT_MARGIN * drift() * age)
        self.strikes = 0 if sound else self.strikes + 1

    def check(self) -> None:
        if self.strikes >= PATIENCE:
            raise UserError(
                f"The engine's and the learner's log-probs have differed by more than worker.rollout.max_logprob_gap="
                f"{self.limit} for {self.strikes} steps (now {self.gap:.3g} on average), so the gradients belong to "
                "another policy than the samples. Likely causes: weights that did not reach the engine; vLLM and "
                "transformers versions that treat media differently; worker.rollout.dtype; or an override_config that "
                "only one of them applies. Try worker.rollout.name=transformers. Or raise the limit, if it is expected."
            )

    def state_dict(self) -> dict[str, Any]:
        return {"strikes": self.strikes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.strikes = state["strikes"]
