"""`easyr1 score RUN`: run an edited reward over dumped rollouts, and show what changes."""

import argparse
import json
from pathlib import Path
from typing import Any

from easyr1.config.credentials import HIDDEN
from easyr1.config.load import CONFIG_FILE, parse_values
from easyr1.config.schema import RewardConfig
from easyr1.config.sets import SETS_KEYS, terms_of
from easyr1.files import decode_text
from easyr1.messages import UserError, listing
from easyr1.plugins import split_spec
from easyr1.preflight.dumped_scores import score_groups
from easyr1.preflight.rescoring import Comparison
from easyr1.rewards.routing import Rewards, rewards_by_route
from easyr1.tracking.history import flatten
from easyr1.tracking.rollout_dump import DumpedGroup, read_rollouts

_SECTION = "worker.reward."
_SETS = ("data.train_files.", "data.val_files.")


def main(argv: list[str]) -> int:
    options = _parser().parse_intermixed_args(argv)
    path = options.run.expanduser()
    next(read_rollouts(path), None)  # report a wrong path before any other mistake
    routes = _rewards(path, options.settings)
    comparison = Comparison(options.examples)
    splits: list[str] = []  # all that the dump has, for the error message

    def is_chosen(group: DumpedGroup) -> bool:
        if group.split not in splits:
            splits.append(group.split)
        return options.split in (None, group.split, group.split.partition("/")[0])

    with Rewards(routes) as rewards:
        rewards.wait_ready()
        groups = filter(is_chosen, read_rollouts(path))
        for group, scores in score_groups(groups, rewards):
            comparison.add(group, scores)
    if not comparison.responses:
        raise UserError(f"--split {options.split}: {path} has {splits}." if splits else f"{path} is empty.")
    functions = dict.fromkeys(term.settings.reward_function for terms in rewards.terms.values() for term in terms)
    print(*comparison.describe(", ".join(functions)), sep="\n")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="easyr1 score",
        description="Run the run's reward file, as it is now, over what trainer.dump_rollouts wrote. No model loads.",
    )
    parser.add_argument("run", type=Path, metavar="RUN", help="a run folder, its rollouts/, or one file in that")
    parser.add_argument(
        "settings", nargs="*", default=[], metavar="KEY=VALUE", help=f"such as {_SECTION}reward_function=new.py:score"
    )
    parser.add_argument("--split", metavar="NAME", help="train, filtered, val or val/<set>; default: all")
    parser.add_argument(
        "--examples", type=_whole_number, default=5, metavar="N", help="changed responses to show; default: 5"
    )
    return parser


def _whole_number(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number from 0, not {text!r}")
    return int(text)


def _rewards(path: Path, overrides: list[str]) -> dict[str, RewardConfig]:
    """The rewards to score with, by route: those that the run recorded, if any, with the overrides applied."""
    applicable = [override for override in overrides if override.startswith((_SECTION, *_SETS))]
    config, errors = parse_values(_recorded_settings(path), applicable)
    mistakes = [
        f"{override}: only {_SECTION}KEY=VALUE applies here, or a set's own reward."
        for override in overrides
        if override not in applicable
    ]
    mistakes += [f"{key}: {message}" for key, message in errors.items()]
    routes = rewards_by_route(config)
    if not routes:
        mistakes.append(f"{_SECTION}reward_function: there is no {CONFIG_FILE} to take it from. Set it to file.py:fn.")
    for reward in (term.settings for own in routes.values() for term in terms_of(own)):
        if not Path(file := split_spec(reward.reward_function)[0]).expanduser().exists():
            mistakes.append(f"{_SECTION}reward_function: {file} does not exist, seen from {Path.cwd()}. Set it anew.")
        for name, value in flatten(reward.reward_function_kwargs, ".").items():
            if HIDDEN in str(value):
                mistakes.append(f"{_SECTION}reward_function_kwargs.{name}: the run did not record this secret. Set it.")
    if mistakes:
        raise UserError(listing("The rollouts cannot be scored:", list(dict.fromkeys(mistakes))))
    return routes


def _recorded_settings(path: Path) -> dict[str, Any]:
    """The rewards and the sets in the run's config, which is in `path` or up to two folders above it."""
    for folder in [path, *path.absolute().parents[:2]]:
        file = folder / CONFIG_FILE
        if not file.is_file():
            continue
        try:
            # Its values are resolved already, so `${` in them is text and must not be interpolated again.
            recorded = json.loads(decode_text(file.read_bytes()).replace("${", "\\\\${"))
            sets = {name: value for name, value in recorded.get("data", {}).items() if name in SETS_KEYS}
            return {"data": sets, "worker": {"reward": dict(recorded["worker"]["reward"])}}
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{file} is not a run's config ({error!r}). Move it, and set {_SECTION}* here.") from None
    return {}
