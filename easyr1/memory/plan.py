"""Values for the automatic memory keys: the fastest that fit the card, by the estimate."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from easyr1.config.fields import Overrides, overridden
from easyr1.config.schema import Config, TrainedModelConfig
from easyr1.memory.activations import Longest
from easyr1.memory.cards import GB
from easyr1.memory.estimate import Estimate, Phase
from easyr1.memory.model_size import ModelSize

USABLE_SHARE = 0.95  # of the card. The estimate has allowances of its own.
# From this size on, a pack's arithmetic outlasts the gathering of each layer over NVLink. Between nodes it is doubled.
_EFFICIENT_PACK, _LARGEST_PACK = 8192, 32768
# A group that does not fit one pack repeats its prompt, which is then an eighth of a pack at most.
_PROMPTS_PER_PACK = 8

INTERVAL = "worker.offload_interval"


@dataclass(frozen=True)
class Limits:
    """What a plan may use. The run tightens these after it runs out of memory."""

    training_bytes: float  # in the learner's phases
    may_skip_offloading: bool = True


def has_automatic_keys(config: Config) -> bool:
    """Whether any memory key is `auto` and matters to this run, so that there is something to plan."""
    if config.trainer.val_only:
        return False
    models = config.trained_models.values()
    return any(_chooses_layers(model) or _chooses_pack(model) for model in models) or _chooses_interval(config)


def _chooses_layers(model: TrainedModelConfig) -> bool:
    return model.model.enable_gradient_checkpointing and model.model.checkpointed_layers == "auto"


def _chooses_pack(model: TrainedModelConfig) -> bool:
    return model.dynamic_batching and model.max_tokens_per_pack == "auto"


def _chooses_interval(config: Config) -> bool:
    return config.asks_for_offloading and config.worker.offload_interval == "auto"


def describe_plan(plan: Overrides, card_bytes: float) -> str:
    settings = " ".join(f"{key}={value}" for key, value in plan.items())
    notice = " Everything fits, so nothing is offloaded." if plan.get(INTERVAL) == "never" else ""
    return f"Chosen for {card_bytes / GB:.0f} GB per GPU: {settings}.{notice}"


class Planner:
    """Chooses the pack size, the offload interval and the number of checkpointed layers.

    A plan is a set of overrides, one for each of those keys that is `auto`.
    """

    def __init__(self, config: Config, size: ModelSize, longest: Longest, card_bytes: float) -> None:
        self.config, self.size, self.longest, self.card_bytes = config, size, longest, card_bytes
        self.models = config.trained_models
        self.layers = {role: size.of(role).decoder.layers for role in self.models}

    @property
    def first_limits(self) -> Limits:
        return Limits(USABLE_SHARE * self.card_bytes)

    @property
    def smallest(self) -> Overrides:
        """The plan that needs the least memory."""
        plan: Overrides = {INTERVAL: "update"} if _chooses_interval(self.config) else {}
        for role, model in self.models.items():
            if _chooses_pack(model):
                plan[_pack_key(role)] = self._pack_sizes(role)[-1]
            if _chooses_layers(model):
                plan[_layers_key(role)] = self.layers[role]
        return plan

    def choose(self, limits: Limits) -> Overrides:
        """The fastest plan within the limits.

        It starts from the smallest plan, and spends memory on what gains the most first: efficient packs, then less
        offloading, then less recomputation. A phase that is over its limit even in the smallest plan may not grow at
        all.
        """
        plan = self.smallest
        budgets = {
            phase.name: max(phase.total, limits.training_bytes if phase.trains else USABLE_SHARE * phase.room)
            for phase in self._phases(plan)
        }

        def take_first_that_fits(key: str, values: Iterable[object]) -> None:
            for value in values:
                if all(phase.total <= budgets[phase.name] for phase in self._phases(plan | {key: value})):
                    plan[key] = value
                    return

        packed = [role for role in self.models if _pack_key(role) in plan]
        for role in packed:
            take_first_that_fits(_pack_key(role), self._pack_sizes(role))
        if INTERVAL in plan:
            take_first_that_fits(INTERVAL, ["never", "step"] if limits.may_skip_offloading else ["step"])
        for role in self.models:
            if _layers_key(role) in plan:
                take_first_that_fits(_layers_key(role), range(self.layers[role]))
        for role in packed:  # any memory that is left spares some gathering
            larger_sizes = []
            tokens = 2 * plan[_pack_key(role)]
            while tokens <= _LARGEST_PACK:
                larger_sizes.append(tokens)
                tokens *= 2
            take_first_that_fits(_pack_key(role), reversed(larger_sizes))
        return plan

    def training_bytes(self, plan: Overrides) -> float:
        """The peak memory of the learner's phases under a plan."""
        return max(phase.total for phase in self._phases(plan) if phase.trains)

    def _phases(self, plan: Overrides) -> list[Phase]:
        return Estimate(overridden(self.config, plan), self.size, self.longest, self.card_bytes).phases()

    def _pack_sizes(self, role: str) -> list[int]:
        """Pack sizes to try, in tokens per device: the least that is efficient, then halves, down to one sequence."""
        config, model, prompt = self.config, self.models[role], self.longest.prompt
        response, shards = config.data.max_response_length, model.fsdp.fsdp_size
        shards = shards if 0 < shards < config.learner_ranks else config.learner_ranks
        hides_gathering = _EFFICIENT_PACK * (2 if shards > config.trainer.n_gpus_per_node else 1)
        one_sequence = math.ceil((prompt + response) / model.ulysses_size)
        shares_prompt = min(prompt + self.longest.group_size(config) * response, _PROMPTS_PER_PACK * prompt)
        sizes = [max(hides_gathering, one_sequence, math.ceil(shares_prompt / model.ulysses_size))]
        while sizes[-1] > one_sequence:
            sizes.append(max(sizes[-1] // 2, one_sequence))
        return sizes


def _pack_key(role: str) -> str:
    return f"worker.{role}.max_tokens_per_pack"


def _layers_key(role: str) -> str:
    return f"worker.{role}.model.checkpointed_layers"
