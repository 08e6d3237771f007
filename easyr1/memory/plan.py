"""Values for the automatic memory keys: the fastest that fit the card, by the estimate."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

from easyr1.config.checks import trained_models
from easyr1.config.fields import Overrides, overridden
from easyr1.config.schema import Config, TrainedModelConfig
from easyr1.memory.activations import Longest
from easyr1.memory.cards import GB
from easyr1.memory.estimate import Estimate, Phase
from easyr1.memory.model_size import ModelSize

USABLE_SHARE = 0.95  # of the card. The estimate has allowances of its own.
# From this size on, a pack's arithmetic outlasts the gathering of each layer over NVLink. Between nodes it is doubled.
_EFFICIENT_PACK, _LARGEST_PACK = 8192, 32768
_PROMPTS_PER_PACK = (
    8  # a group that does not fit one pack repeats its prompt, which is then an eighth of a pack at most
)

INTERVAL = "worker.offload_interval"


@dataclass(frozen=True)
class Limits:
    """What a plan may use. An overflow tightens them."""

    training_bytes: float  # in the learner's phases
    may_skip_offloading: bool = True


def has_automatic_keys(config: Config) -> bool:
    models = trained_models(config).values()
    chooses = any(_chooses_layers(each) or _chooses_pack(each) for each in models) or _chooses_interval(config)
    return chooses and not config.trainer.val_only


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
    """A plan is a set of overrides, one for each key that is `auto`."""

    def __init__(self, config: Config, size: ModelSize, longest: Longest, card_bytes: float) -> None:
        self.config, self.size, self.longest, self.card_bytes = config, size, longest, card_bytes
        self.models = trained_models(config)
        self.layers = {"actor": size.decoder.layers} | ({"critic": size.critic.decoder.layers} if size.critic else {})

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
        """From the smallest plan, buy what gains the most first: efficient packs, less offloading, less recomputation.

        A phase that is over its limit even in the smallest plan may not grow at all.
        """
        plan = self.smallest
        rooms = {
            phase.name: max(phase.total, limits.training_bytes if phase.trains else USABLE_SHARE * phase.room)
            for phase in self._phases(plan)
        }

        def take_first_that_fits(key: str, values: Iterable[object]) -> None:
            for value in values:
                if all(phase.total <= rooms[phase.name] for phase in self._phases(plan | {key: value})):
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
            doubled = (plan[_pack_key(role)] * 2**times for times in itertools.count(1))
            take_first_that_fits(_pack_key(role), [*itertools.takewhile(lambda x: x <= _LARGEST_PACK, doubled)][::-1])
        return plan

    def training_bytes(self, plan: Overrides) -> float:
        return max(phase.total for phase in self._phases(plan) if phase.trains)

    def _phases(self, plan: Overrides) -> list[Phase]:
        return Estimate(overridden(self.config, plan), self.size, self.longest, self.card_bytes).phases()

    def _pack_sizes(self, role: str) -> list[int]:
        """In tokens per device: the least that is efficient, and then halves of that, down to one longest sequence."""
        config, model, prompt = self.config, self.models[role], self.longest.prompt
        response, shards = config.data.max_response_length, model.fsdp.fsdp_size
        shards = shards if 0 < shards < config.learner_ranks else config.learner_ranks
        hides_gathering = _EFFICIENT_PACK * (2 if shards > (config.trainer.n_gpus_per_node or 1) else 1)
        one_sequence = -(-(prompt + response) // model.ulysses_size)
        shares_prompt = min(prompt + config.worker.rollout.n * response, _PROMPTS_PER_PACK * prompt)
        sizes = [max(hides_gathering, one_sequence, -(-shares_prompt // model.ulysses_size))]
        while sizes[-1] > one_sequence:
            sizes.append(max(sizes[-1] // 2, one_sequence))
        return sizes


def _pack_key(role: str) -> str:
    return f"worker.{role}.max_tokens_per_pack"


def _layers_key(role: str) -> str:
    return f"worker.{role}.model.checkpointed_layers"
