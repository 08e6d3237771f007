"""Stops a run whose engine and learner no longer compute the same policy."""

from collections.abc import Mapping
from typing import Any

from easyr1.messages import UserError

PATIENCE = 3  # steps
GAP_PER_STALE_STEP = 0.2  # far above what a sound update moves, and far below the gap to wrong weights


class GapGuard:
    def __init__(self, limit: float) -> None:
        self.limit = limit
        self.strikes = 0
        self.gap = 0.0

    def observe(self, metrics: Mapping[str, float]) -> None:
        self.gap, age = metrics["rollout/logprob_gap_mean"], metrics.get("rollout/staleness_mean", 0)
        self.strikes = 0 if self.gap <= self.limit + GAP_PER_STALE_STEP * age else self.strikes + 1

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
