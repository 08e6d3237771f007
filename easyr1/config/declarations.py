"""What the declaration of a config key can say. `schema.py` declares the keys."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Literal

BOUNDS = {"ge": "at least", "gt": "above", "le": "at most"}  # pydantic's names, and the words for them


class OnResume(Enum):
    """What changing a key means to a resumed run. The values are the configuration reference's words."""

    HARMLESS = "harmless"  # speed, memory, layout and logging
    # With partial rollouts, the draws in flight decide which ones a step trains on.
    LIMITS_DRAWS = "harmless without partial rollouts"
    RECORDED = "recorded"  # announced, and recorded with its step
    RESETS_BEST = "resets best"  # the same, and validation scores no longer compare with earlier ones
    REFUSED = "refused"  # the stored tensors would mean something else


HARMLESS, LIMITS_DRAWS, RECORDED, RESETS_BEST, REFUSED = OnResume


@dataclass(frozen=True, eq=False)
class Condition:
    """Something that must hold for a key to have an effect. If it does not, and the key is set, the run says why.

    `holds` is given the whole config (`run`), the section that has the key (`section`), or the model that the key
    belongs to, such as `worker.critic` (`role`). It is None if the code that resolves the setting decides.
    """

    holds: Callable[[Any], object] | None
    otherwise: str  # it follows "No effect, since", and may use {run} and {section}
    scope: Literal["run", "section", "role"] = "run"


def never(reason: str) -> Condition:
    """The condition of a key that is accepted only so that EasyR1's configs load."""
    return Condition(lambda _: False, reason)


def key(
    default: Any,
    doc: str,
    on_resume: OnResume,
    *,
    only_if: Sequence[Condition] = (),
    always_applies: bool = False,
    names: Literal["script", "files", "folder", "model"] | None = None,
    **bounds: float,
) -> Any:
    """Declare a config key, with any of the `BOUNDS`.

    It has the conditions of its sections too, unless it `always_applies`. A value that `names` something on the disk is
    located when the config loads. A resumed run compares a script or files by their content, since they may move.
    """
    metadata = {
        "doc": doc,
        "on_resume": on_resume,
        "only_if": only_if,
        "always_applies": always_applies,
        "names": names,
    }
    return field(default_factory=lambda: copy.deepcopy(default), metadata=metadata | bounds)


def section(keys: type, only_if: Sequence[Condition] = ()) -> Any:
    """Declare a section. Its conditions hold for every key in it."""
    return field(default_factory=keys, metadata={"only_if": only_if})
