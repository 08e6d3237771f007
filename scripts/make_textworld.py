"""Make games with TextWorld's generator, and the tables that list them, for examples/agents/textworld.yaml."""

import argparse
import json
from pathlib import Path

import textworld

PROMPT = "You are playing a text adventure. Reach the goal. Reply with one of the listed commands and nothing else."
VALIDATION_SEEDS = 1_000_000  # so that more training games never reach them


def make_game(folder: Path, seed: int, rooms: int, objects: int, quest_length: int) -> str:
    """The game's file name. It spells the settings, so a game that exists is kept."""
    path = folder / f"r{rooms}-o{objects}-q{quest_length}-{seed}.z8"
    if not (path.exists() and path.with_suffix(".json").exists()):
        options = textworld.GameOptions()
        options.nb_rooms, options.nb_objects, options.quest_length = rooms, objects, quest_length
        options.seeds, options.path, options.force_recompile = seed, str(path), True
        textworld.make(options)
        path.with_suffix(".ni").unlink(missing_ok=True)  # Inform's source
    return path.name


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--out", type=Path, default="examples/agents/textworld", help="folder for tables and games/")
    parser.add_argument("--train", type=int, default=16, help="training games")
    parser.add_argument("--val", type=int, default=8, help="validation games")
    parser.add_argument("--rooms", type=int, default=2, help="rooms in a game")
    parser.add_argument("--objects", type=int, default=3, help="least objects in a game")
    parser.add_argument("--quest-length", type=int, default=2, help="commands that a quest takes")
    args = parser.parse_args(arguments)
    games = args.out.resolve() / "games"
    games.mkdir(parents=True, exist_ok=True)
    (games / ".gitignore").write_text("*\n")
    for table, first, count in (("train", 1, args.train), ("val", VALIDATION_SEEDS, args.val)):
        rows = []
        for seed in range(first, first + count):
            try:
                game = make_game(games, seed, args.rooms, args.objects, args.quest_length)
            except textworld.generator.QuestGenerationError:
                parser.error(f"seed {seed} has no quest that long. Lower --quest-length, or add --rooms or --objects.")
            rows.append({"prompt": PROMPT, "game": game})
        (args.out / f"{table}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        print(f"{args.out / table}.jsonl: {count} games")


if __name__ == "__main__":
    main()
