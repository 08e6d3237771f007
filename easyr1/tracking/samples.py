"""`samples/`: a few groups from a few steps, with thumbnails, for the report. Its size has a bound."""

import base64
import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from easyr1.messages import UserError, warn_once
from easyr1.models.control_tokens import unmarked
from easyr1.records import Episode, Group, Medium, Turn
from easyr1.tracking.files import json_lines, parse_line, plain, replace, step_file, step_files

SAMPLES_FOLDER = "samples"
VERSION = 1
STEPS_KEPT = 24  # per split
GROUPS_KEPT = 4
RESPONSES_KEPT = 16
EPISODES_KEPT = 4  # where they have several turns
TURNS_KEPT = 12  # the first ones, and the last
MEDIA_KEPT = 4
FRAMES_KEPT = 6
CHARACTERS_KEPT = 4000

Sample = dict[str, Any]  # a group as plain data: see `describe`


def describe(step: int, split: str, group: Group) -> Sample:
    """All that is shown of a group. It holds no reference to it, so the group's pixels can be freed."""
    answer = group.task.answer
    episodes = group.episodes
    kept = RESPONSES_KEPT if all(len(episode.turns) == 1 for episode in episodes) else EPISODES_KEPT
    if len(episodes) > kept:  # from the worst to the best, evenly
        episodes = _evenly(sorted(episodes, key=lambda episode: episode.reward), kept)
    return {
        "version": VERSION,
        "step": step,
        "split": split,
        "location": group.task.location,
        "prompt": _shortened(unmarked(group.prompt.text)),
        "answer": _shortened(answer if isinstance(answer, str) else json.dumps(plain(answer), ensure_ascii=False)),
        "media": [_describe_medium(medium) for medium in group.prompt.media[:MEDIA_KEPT]],
        "media_count": len(group.prompt.media),
        "responses": [_describe_episode(episode) for episode in episodes],
        "response_count": len(group.episodes),
    }


def choose(groups: Sequence[Group]) -> list[Group]:
    """Groups from the lowest mean reward to the highest, so that failures and successes both show."""
    scored = [group for group in groups if group.episodes]
    return _evenly(sorted(scored, key=lambda group: float(np.mean([e.reward for e in group.episodes]))), GROUPS_KEPT)


def store(run_folder: Path, samples: list[Sample]) -> None:
    """Write one step's samples, then drop the step that leaves the smallest gap. The first and the last stay."""
    folder = run_folder / SAMPLES_FOLDER
    path = step_file(folder, samples[0]["step"], samples[0]["split"])
    replace(path, json_lines(samples[:GROUPS_KEPT]))
    kept = [(step, file) for step, split, file in step_files(folder) if path.name.endswith(f".{split}.jsonl")]
    while len(kept) > STEPS_KEPT:
        crowded = min(range(1, len(kept) - 1), key=lambda index: kept[index + 1][0] - kept[index - 1][0])
        kept.pop(crowded)[1].unlink()


def read_samples(run_folder: Path) -> list[Sample]:
    samples = []
    for _, _, path in step_files(run_folder / SAMPLES_FOLDER):
        try:
            records = [record for record in map(parse_line, path.read_bytes().splitlines()) if record]
        except FileNotFoundError:  # the run is going on, and has just dropped it
            continue
        if any(record.get("version") != VERSION for record in records):
            raise UserError(f"{path} is in a newer format. Upgrade easyr1 to read it.")
        samples += records
    return samples


def thumbnails(sample: Sample) -> list[Image.Image]:
    frames = [frame for medium in sample["media"] for frame in medium["frames"]]
    return [Image.open(io.BytesIO(base64.b64decode(frame["jpeg"]))) for frame in frames]


def _describe_episode(episode: Episode) -> dict[str, Any]:
    return {
        "text": _shortened("\n".join(turn.text for turn in episode.turns)),
        "tokens": sum(len(turn.ids) for turn in episode.turns),
        "cut": episode.turns[-1].finish_reason == "length",
        "scores": dict(episode.scores),
        "advantage": episode.advantage,
        **({} if episode.agent_scores is None else {"turns": _describe_turns(episode.turns)}),
    }


def _describe_turns(turns: list[Turn]) -> list[dict[str, Any]]:
    numbered = list(enumerate(turns, 1))
    described = []
    for number, turn in [*numbered[: TURNS_KEPT - 1], *numbered[TURNS_KEPT - 1 :][-1:]]:
        observation = turn.observation or ""
        shown = turn.prompt.media[::-1][: observation.count("<image>")][::-1]  # the newest are this turn's
        media = [_describe_medium(medium, side=128) for medium in shown[-MEDIA_KEPT:]]
        texts = {"observation": _shortened(observation), "text": _shortened(turn.text)}
        described.append({"number": number, **texts, "media": media, "valid": turn.valid})
    return described


def _describe_medium(medium: Medium, side: int = 384) -> dict[str, Any]:
    shape = medium.shape
    try:
        pixels = medium.pixels.get()
        shown = _evenly(list(zip(shape.timestamps, pixels, strict=False)), FRAMES_KEPT)
        frames = [{"time": time, "jpeg": _jpeg(frame, side if len(shown) == 1 else side // 2)} for time, frame in shown]
    except Exception as error:
        warn_once(f"Some samples in the report will have no picture: {error}", topic="thumbnail")
        frames = []
    return {"kind": shape.kind, "size": list(shape.size), "frame_count": shape.frames, "frames": frames}


def _jpeg(frame: np.ndarray, side: int) -> str:
    image, buffer = Image.fromarray(frame), io.BytesIO()
    image.thumbnail((side, side))
    image.save(buffer, "JPEG", quality=75)
    return base64.b64encode(buffer.getvalue()).decode()


def _shortened(text: str) -> str:
    """Both ends stay, since an answer comes last."""
    extra, half = len(text) - CHARACTERS_KEPT, CHARACTERS_KEPT // 2
    return text if extra <= 0 else f"{text[:half]}\n[... {extra} characters left out ...]\n{text[-half:]}"


def _evenly(items: list[Any], count: int) -> list[Any]:
    return [items[index] for index in np.linspace(0, len(items) - 1, min(count, len(items))).round().astype(int)]
