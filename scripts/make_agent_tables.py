"""Write the FrozenLake and MiniWoB++ tables in examples/agents/."""

import json
import sys
from pathlib import Path
from typing import Any

LAKE_PROMPT = (
    "You are the red dot. Walk to the green square, and stay off the black ones. "
    "Reply with one word: right, down, left or up."
)
# Few and small, since each new picture costs a pass of the vision tower.
TRAIN_MAPS = ("SFF/FFF/FFG", "SFF/HFF/FFG", "SHF/FFF/FFG", "SFH/FFF/FFG", "SFF/FFF/HFG", "SFF/FHF/FFG")
VAL_MAPS = ("SFF/FFH/FFG", "SFF/FFF/FHG", "SFH/FFF/HFG")
WEB_PROMPT = "Question: which option is right? Answer with its number, or its name in quotes.\n"


def write(path: Path, rows: list[dict[str, Any]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def main(folder: Path) -> None:
    for table, maps in (("train", TRAIN_MAPS), ("val", VAL_MAPS)):
        write(folder / "frozen_lake" / f"{table}.jsonl", [{"prompt": LAKE_PROMPT, "map": lake} for lake in maps])
    for table, seeds in (("train", range(64)), ("val", range(1_000_000, 1_000_032))):
        rows = [{"prompt": WEB_PROMPT, "task": "click-button", "seed": seed} for seed in seeds]
        write(folder / "miniwob" / f"{table}.jsonl", rows)


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "examples/agents"))
