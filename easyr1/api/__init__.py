"""The public types for `algorithm.plugin`. docs/plugins.md describes them."""

from easyr1.api.plugin import Plugin, PolicyLossInputs, Response, RolloutPolicy, Step
from easyr1.api.view import View

__all__ = ["Plugin", "PolicyLossInputs", "Response", "RolloutPolicy", "Step", "View"]
