"""The trainer's state in a checkpoint: all that a resume needs beside the tensors. `checkpoint.json` holds it."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self, TypedDict


@dataclass(frozen=True)
class Best:
    """The step with the best validation score so far."""

    step: int
    score: float


@dataclass(frozen=True)
class Settings:
    """A run's config, in the form in which a resumed run is compared with it."""

    values: dict[str, Any] = field(default_factory=dict)  # by dotted key, without credentials
    contents: dict[str, str] = field(default_factory=dict)  # a hash of a key's files, or of kwargs with credentials
    total_steps: int | None = None
    applied_columns: list[str] | None = None  # such as `system`. None if the release that recorded it ignored them.


class SamplerState(TypedDict):
    """Where a run is in its data. Each source of groups fills in what it uses, since a resume may change the source."""

    position: int  # the number of the next draw
    mixture: list[dict[str, Any]] | None  # each period of a mixture's weights: see `data/order.py`
    keep_rate: float  # online filtering's estimate of the share of groups that it keeps
    keep_rate_draws: float  # how many draws that rests on
    size_of_group: float | None  # in turns, with `data.train_batch_size`
    tie_streaks: str | None  # for `algorithm.skip_tied`
    carried: list[int]  # the draws that partial rollouts still owe a step
    paused_with: dict[str, Any] | None  # the sampling parameters of their stored tokens
    proposed: int  # how many draws a curriculum has inserted
    failures: list[dict[str, Any]]  # the rows that it proposes from


def new_sampler_state() -> SamplerState:
    """Before step 1, filtering assumes that half of the groups are kept, as if from eight draws."""
    return SamplerState(
        position=0,
        mixture=None,
        keep_rate=0.5,
        keep_rate_draws=8.0,
        size_of_group=None,
        tie_streaks=None,
        carried=[],
        paused_with=None,
        proposed=0,
        failures=[],
    )


class MethodState(TypedDict):
    """What a method carries from step to step. Each fills in what it uses, since a resume may change the method."""

    estimator: dict[str, Any]  # the advantage estimator's own, and under `plugin` a plugin's
    kl: dict[str, float]  # the adaptive KL weight
    skips: int  # the actor's updates in a row whose gradient was not finite
    critic_skips: int


def new_method_state() -> MethodState:
    return MethodState(estimator={}, kl={}, skips=0, critic_skips=0)


@dataclass
class TrainerState:
    """The defaults describe a checkpoint that holds weights alone, as another trainer's does."""

    # What the run is.
    settings: Settings = field(default_factory=Settings)
    settings_history: list[dict[str, Any]] = field(default_factory=list)  # each resume that changed some
    fingerprints: dict[str, str] = field(default_factory=dict)  # of the `model` and the training `data`
    sets: list[list[str]] = field(default_factory=list)  # each set's name and fingerprint, in the order of `rows.npz`
    hub_commits: dict[str, str] = field(default_factory=dict)  # by Hub id
    origin: str | None = None  # the last checkpoint that `trainer.load_checkpoint_path` named
    memory_plan: dict[str, Any] = field(default_factory=dict)

    # Where it was after this step. None: that part starts afresh.
    sampler: SamplerState | None = None
    algorithm: MethodState | None = None
    tracker: dict[str, Any] | None = None
    gap_strikes: int = 0  # steps in a row whose log-prob gap was over the limit
    is_last: bool = False

    # Validation, and the checkpoints that are kept for it.
    validated: bool = False  # this step has been
    score: float | None = None
    lowest_scores: dict[str, float] = field(default_factory=dict)  # what a response that cannot be scored counts as
    best: Best | None = None
    validations_since_best: int = 0
    former_bests: list[int] = field(default_factory=list)  # by scores that no longer compare. They are never pruned.
    automatic_steps: list[int] = field(default_factory=list)  # the saves that no key asked for: see `pruning.py`

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """`stored` is of the present version. `migration.py` reads any."""
        best = Best(**stored["best"]) if stored["best"] else None
        return replace(cls(**stored), best=best, settings=Settings(**stored["settings"]))
