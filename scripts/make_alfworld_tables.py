"""List the games that `alfworld-download` fetched, in the tables that examples/agents/alfworld_*.yaml read."""

import argparse
import json
import os
import random
from pathlib import Path

PROMPT = (
    "You are a household robot, and you act by typing commands. Each turn shows your task, what you see and the "
    "commands you can use. First reason inside <think></think>. Then give exactly one of those commands inside "
    "<action></action>."
)
SPLITS = ("train", "valid_seen", "valid_unseen")
TASK_TYPES = (
    "pick_and_place",
    "pick_two_obj_and_place",
    "look_at_obj_in_light",
    "pick_heat_then_place_in_recep",
    "pick_cool_then_place_in_recep",
    "pick_clean_then_place_in_recep",
)


def rows_of(data: Path, split: str) -> list[dict[str, str]]:
    """The games that ALFWorld's own loader takes: solvable, of its six types, and without slicing."""
    rows = []
    for path in sorted(data.glob(f"json_2.1.1/{split}/*/*/game.tw-pddl")):
        task = path.parents[1].name  # such as pick_and_place_simple-Mug-None-Desk-308
        task_type = task.partition("-")[0].removesuffix("_simple")
        if task_type not in TASK_TYPES or "Sliced" in task:
            continue
        try:
            solvable = json.loads(path.read_text()).get("solvable")
        except ValueError as error:
            raise SystemExit(f"{path} is not JSON ({error}). Delete it, or download the games again.") from None
        if solvable:
            rows.append({"prompt": PROMPT, "game": path.relative_to(data).as_posix(), "task_type": task_type})
    return rows


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--data", type=Path, default=os.getenv("ALFWORLD_DATA", "~/.cache/alfworld"), help="the games")
    parser.add_argument("--out", type=Path, default="examples/agents/alfworld/tables", help="folder for the tables")
    parser.add_argument("--val", type=int, default=128, help="most games in each validation table. 0: all")
    args = parser.parse_args(arguments)
    data = args.data.expanduser()
    tables = {split: rows_of(data, split) for split in SPLITS}
    if empty := [split for split, rows in tables.items() if not rows]:
        parser.error(f"{data}/json_2.1.1/{empty[0]} has no games. Run `alfworld-download`, or set ALFWORLD_DATA.")
    args.out.mkdir(parents=True, exist_ok=True)
    for split, rows in tables.items():
        if split != "train" and 0 < args.val < len(rows):
            rows = random.Random(0).sample(rows, args.val)  # the first ones would leave out whole task types
        (args.out / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        print(f"{args.out / split}.jsonl: {len(rows)} games")


if __name__ == "__main__":
    main()
