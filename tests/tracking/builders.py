"""Groups and trackers for these tests."""

import json

import numpy as np

from easyr1.config.schema import Config, TrainerConfig
from easyr1.records import Episode, Group, LocalPixels, MediaShape, Medium, Prompt, Size, Task, Turn
from easyr1.tracking.tracker import Tracker


def medium(frames=1, color=(200, 30, 30), pixels=None):
    size = Size(64, 48)
    shape = MediaShape("image" if frames == 1 else "video", size, tuple(index / 2 for index in range(frames)))
    return Medium("digest", size, shape, pixels or LocalPixels(np.full((frames, 48, 64, 3), color, np.uint8)))


def group(scores, text="four", media=(), name="row", lengths=None, prompt_length=5, answer="4"):
    """A score is a number or a dict. A response of 8 tokens was cut off."""
    prompt = Prompt(f"Question {name}", np.zeros(prompt_length, int), np.zeros((1, prompt_length), int), tuple(media))
    scores = [score if isinstance(score, dict) else {"overall": score} for score in scores]
    mean = np.mean([score["overall"] for score in scores])
    episodes = []
    for score, length in zip(scores, lengths or [3] * len(scores), strict=True):
        turn = Turn(prompt, np.zeros(length, int), np.zeros(length), "length" if length == 8 else "stop", 0, text)
        episodes.append(Episode([turn], score, score["overall"] - mean))
    return Group(Task(name, f"train.jsonl {name}", [], (), answer, {}), episodes)


def tracker(folder, resumed_step=None, state=None, logger=("file",), **keys):
    config = Config(trainer=TrainerConfig(logger=list(logger), **keys))
    return Tracker(config, folder, 10, resumed_step, json.loads(json.dumps(state)))


def lines(path):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    return [json.loads(line, parse_constant=refuse) for line in path.read_bytes().splitlines()]
