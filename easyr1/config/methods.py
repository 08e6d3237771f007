"""The methods as a config sees them: which one its keys name, what that needs, and the rules for its own keys.

This is the only module outside `easyr1/methods/` that tells one method from another. It is not in that package because
a config is checked before torch is imported.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from easyr1.config.declarations import Condition

if TYPE_CHECKING:
    from easyr1.config.schema import AlgorithmConfig, Config

IsGiven = Callable[[str], bool]  # whether the user has set a dotted key, even to its default
_BY_ESTIMATOR = {"gae": "ppo", "webrl": "webrl"}


@dataclass(frozen=True)
class Needs:
    """What a method needs from the rest of the trainer."""

    rollouts: bool = True  # an engine generates the training responses. Otherwise the rows hold them.
    reward: bool = True  # the gradient depends on the responses' scores
    reference: bool = True  # a KL term applies, unless the config turns it off
    critic: bool = False
    teacher: bool = False


class MethodDeclaration:
    """A method's needs and rules. The defaults are GRPO's."""

    name = "grpo"  # its class's key in `methods/registry.py`
    held_out_metric = "val/reward_score"  # picks the best checkpoint if validation has no reward
    has_policy_ratio = True  # importance correction can apply to its loss

    @property
    def runs_without_models(self) -> bool:
        """Whether its `prepare` needs nothing of the workers but log-probs, which `easyr1 check` can make up."""
        return self.name in ("grpo", "plugged_grpo")

    def needs(self, config: "Config") -> Needs:
        return Needs()

    def imply(self, config: "Config", is_given: IsGiven) -> None:
        """Set the defaults that this method changes, in place."""

    def contradictions(self, config: "Config") -> Iterator[str]:
        """An error for each setting that this method cannot train with."""
        yield from ()

    def title(self, config: "Config") -> str:
        """What a model card calls it."""
        return config.algorithm.adv_estimator

    def describe(self, config: "Config") -> str:
        """A line for `easyr1 check`."""
        return _describe_policy_gradient(config, config.algorithm.adv_estimator)


def _describe_policy_gradient(config: "Config", advantages: str) -> str:
    algorithm = config.algorithm
    place = "loss" if algorithm.use_kl_loss else "reward"
    kl = f"{algorithm.kl_coef:g} x {algorithm.kl_penalty} in the {place}" if config.uses_kl else "none"
    return f"Advantages: {advantages}. Loss: {config.worker.actor.loss_type}. KL: {kl}."


class _PluggedGrpo(MethodDeclaration):
    name = "plugged_grpo"

    def contradictions(self, config: "Config") -> Iterator[str]:
        if config.worker.agent.enabled:
            yield "algorithm.plugin: it takes single responses, and not an agent's episodes. Unset it, or the agent."

    def title(self, config: "Config") -> str:
        return f"{config.algorithm.adv_estimator} with {str(config.algorithm.plugin).rpartition(':')[2]}"


class _SelfTeacher(MethodDeclaration):
    """RLSD or SDAR: GRPO, with the actor as its own teacher."""

    def __init__(self, name: str) -> None:
        self.name = name

    def contradictions(self, config: "Config") -> Iterator[str]:
        if config.algorithm.rlsd.enable and config.algorithm.sdar.enable:
            yield "algorithm.rlsd.enable and algorithm.sdar.enable are both true. Choose one."
        teacher = getattr(config.algorithm, self.name)
        if not (teacher.skills_dir or teacher.hint_template):
            yield f"algorithm.{self.name}: the teacher has no hint. Set its skills_dir or its hint_template."


class _Ppo(MethodDeclaration):
    name = "ppo"

    def needs(self, config: "Config") -> Needs:
        return Needs(critic=not config.trainer.val_only)

    def contradictions(self, config: "Config") -> Iterator[str]:
        for name in ("rlsd", "sdar"):
            if getattr(config.algorithm, name).enable:
                yield f"algorithm.{name}.enable: it works with estimators that need no critic, such as multi_step_grpo."


class _WebRl(_Ppo):
    name = "webrl"
    has_policy_ratio = False

    def imply(self, config: "Config", is_given: IsGiven) -> None:
        if config.trainer.val_only:
            return
        config.algorithm.disable_kl = True  # its loss holds its own KL constraint
        if not is_given("worker.actor.loss_avg_mode"):
            config.worker.actor.loss_avg_mode = "seq"
        if not is_given("trainer.save_freq"):  # a step is a whole phase
            config.trainer.save_freq = 1
        if not is_given("trainer.export_every_save"):
            config.trainer.export_every_save = True

    def contradictions(self, config: "Config") -> Iterator[str]:
        yield from super().contradictions(config)
        algorithm = config.algorithm
        for key, clashes in (
            ("worker.actor.loss_type", config.worker.actor.loss_type != "default"),
            ("worker.actor.loss_avg_mode", config.worker.actor.loss_avg_mode != "seq"),
            ("algorithm.importance_correction", algorithm.importance_correction),
            ("algorithm.ratio_mask_low", algorithm.ratio_mask_low),
            ("algorithm.ratio_mask_high", algorithm.ratio_mask_high),
            ("algorithm.mask_truncated", algorithm.mask_truncated),
            ("algorithm.old_log_probs", algorithm.old_log_probs == "engine"),
            ("algorithm.partial_rollout.enable", algorithm.partial_rollout.enable),
            ("worker.hybrid_engine", not config.worker.hybrid_engine),
        ):
            if clashes:
                yield f"{key}: webrl has a loss of its own, without ratios, and its phases do not overlap. Unset it."
        if algorithm.online_filtering and algorithm.webrl.proposer:
            yield "algorithm.online_filtering: it drops the failures that algorithm.webrl.proposer needs. Unset one."
        for name in ("replay", "value"):
            if getattr(algorithm.webrl, f"{name}_low") > getattr(algorithm.webrl, f"{name}_high"):
                yield f"algorithm.webrl.{name}_low is above algorithm.webrl.{name}_high, so nothing would be kept."


class _Sft(MethodDeclaration):
    name = "sft"
    held_out_metric = "val/sft_loss"
    has_policy_ratio = False

    def needs(self, config: "Config") -> Needs:
        return Needs(rollouts=False, reward=False, reference=False)

    def title(self, config: "Config") -> str:
        return self.name

    def describe(self, config: "Config") -> str:
        return "Loss: cross-entropy on the rows' responses."


class _Distillation(MethodDeclaration):
    name = "distill"
    held_out_metric = "val/teacher_kl"

    def needs(self, config: "Config") -> Needs:
        algorithm = config.algorithm  # the teacher already anchors the student, so a KL loss must be asked for
        return Needs(reward=algorithm.distill.reward_coef > 0, reference=bool(algorithm.use_kl_loss), teacher=True)

    def contradictions(self, config: "Config") -> Iterator[str]:
        algorithm = config.algorithm
        for key, clashes in (
            ("algorithm.adv_estimator", algorithm.adv_estimator in _BY_ESTIMATOR),
            ("algorithm.rlsd.enable", algorithm.rlsd.enable),
            ("algorithm.sdar.enable", algorithm.sdar.enable),
            ("algorithm.skip_tied.enable", algorithm.skip_tied.enable),
        ):
            if clashes:
                yield f"{key}: algorithm.method=distill has no critic and no hint, and learns from ties too. Unset it."

    def title(self, config: "Config") -> str:
        return self.name

    def describe(self, config: "Config") -> str:
        advantages = f"from the teacher, {config.worker.teacher.model_path}"
        if reward_coef := config.algorithm.distill.reward_coef:
            advantages += f" + {reward_coef:g} x {config.algorithm.adv_estimator}"
        return _describe_policy_gradient(config, advantages)


DECLARATIONS = {
    method.name: method
    for method in (
        MethodDeclaration(),
        _PluggedGrpo(),
        _SelfTeacher("rlsd"),
        _SelfTeacher("sdar"),
        _Ppo(),
        _WebRl(),
        _Sft(),
        _Distillation(),
    )
}


def method_of(algorithm: "AlgorithmConfig") -> MethodDeclaration:
    """The method that `algorithm.method` names. Under `rl`, the keys of EasyR1 and its forks choose one."""
    if algorithm.method != "rl":
        return DECLARATIONS[algorithm.method]
    if algorithm.adv_estimator in _BY_ESTIMATOR:
        return DECLARATIONS[_BY_ESTIMATOR[algorithm.adv_estimator]]
    if algorithm.rlsd.enable:
        return DECLARATIONS["rlsd"]
    if algorithm.sdar.enable:
        return DECLARATIONS["sdar"]
    return DECLARATIONS["plugged_grpo" if algorithm.plugin else "grpo"]


def plugin_contradictions(config: "Config") -> Iterator[str]:
    """An error if the run's method would never call its plugin. In SFT, no `algorithm` key applies."""
    if config.algorithm.plugin and config.needs.rollouts and not isinstance(config.method, _PluggedGrpo):
        yield f"algorithm.plugin: it changes GRPO and its relatives, and this run is {config.method.name}. Unset it."


# When the keys that belong to some methods have an effect.
SAMPLES = Condition(lambda run: run.needs.rollouts, "algorithm.method is {run.algorithm.method}")
READS_RESPONSES = Condition(lambda run: not run.needs.rollouts, "algorithm.method is not sft")
USES_REWARD = Condition(lambda run: run.needs.reward, "algorithm.distill.reward_coef is 0")
HAS_TEACHER = Condition(lambda run: run.needs.teacher, "algorithm.method is not distill")
HAS_CRITIC = Condition(lambda run: isinstance(run.method, _Ppo), "there is no critic")
USES_GAE = Condition(lambda run: run.method.name == "ppo", "the estimator is not gae")
USES_WEBRL = Condition(lambda run: run.method.name == "webrl", "the estimator is not webrl")
USES_PPO_LOSSES = Condition(lambda run: run.method.name != "webrl", "webrl has losses of its own")
