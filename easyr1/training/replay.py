"""WebRL's buffer of successful trajectories."""

import dataclasses
import math
from functools import partial
from pathlib import Path
from typing import Any

from easyr1.config.schema import Config
from easyr1.models.prompt_format import PromptFormat
from easyr1.records import Episode, Group, Medium, Task, Turn
from easyr1.training.saving import Writer
from easyr1.training.trajectories import PngPixels, Trajectory, read_trajectories, write_trajectories

FILE = Path("replay", "trajectories.jsonl")  # in a checkpoint
_NO_ROW = Task("replay", "A trajectory in the replay buffer", [], (), "", {})


class Replay:
    """Pictures are held compressed, and each once."""

    def __init__(self, config: Config, prompt_format: PromptFormat) -> None:
        self.config, self.format = config, prompt_format
        self._trajectories: list[Trajectory] = []  # never changed in place: a save may still be reading it
        for file in config.algorithm.webrl.replay_files:
            self.add(read_trajectories(Path(file), config, prompt_format))

    @property
    def steps(self) -> int:
        return sum(map(len, self._trajectories))

    def add(self, trajectories: list[Trajectory]) -> None:
        held = {m.digest: m for each in self._trajectories for turn in each for m in turn.prompt.media}

        def compressed(medium: Medium) -> Medium:
            if medium.digest not in held:
                held[medium.digest] = dataclasses.replace(medium, pixels=PngPixels.of(medium.pixels))
            return held[medium.digest]

        def lasting(turn: Turn) -> Turn:
            prompt = dataclasses.replace(turn.prompt, media=tuple(map(compressed, turn.prompt.media)))
            return dataclasses.replace(turn, prompt=prompt)

        room, kept = self.config.algorithm.webrl.replay_size, []
        for trajectory in reversed([*self._trajectories, *([*map(lasting, each)] for each in trajectories)]):
            if (room := room - len(trajectory)) < 0:
                break
            kept.append(trajectory)
        self._trajectories = kept[::-1]

    def groups(self) -> list[Group]:
        return [Group(_NO_ROW, [Episode(turns, {"overall": math.inf})]) for turns in self._trajectories]

    def writer(self) -> Writer:
        return partial(_write, self._trajectories)

    def read(self, checkpoint: Path) -> None:
        self._trajectories = []
        self.add(read_trajectories(checkpoint / FILE, self.config, self.format))

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """It is all in the files."""


def _write(trajectories: list[Trajectory], checkpoint: Path) -> None:
    write_trajectories(checkpoint / FILE, trajectories)
