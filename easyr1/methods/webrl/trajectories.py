"""The replay format: one successful trajectory per line of JSONL. docs/critic.md describes it."""

import dataclasses
import io
import json
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from easyr1.config.schema import Config
from easyr1.data.chats import chat_messages
from easyr1.data.errors import BadRow, capped_listing, reason
from easyr1.data.prompts import image_medium
from easyr1.files import decode_text, require_version
from easyr1.messages import UserError
from easyr1.models.prompt_format import PromptFormat
from easyr1.models.replies import ReplyEncoder
from easyr1.models.source import end_of_sequence_ids
from easyr1.records import LocalPixels, MediaShape, Medium, Pixels, Prompt, Size, Turn

VERSION = 1
Trajectory = list[Turn]


@dataclasses.dataclass(frozen=True)
class PngPixels:
    """The frames, one below the other, as one PNG file's bytes."""

    data: bytes
    frames: int

    @classmethod
    def of(cls, pixels: Pixels) -> "PngPixels":
        if isinstance(pixels, cls):
            return pixels
        array, buffer = pixels.get(), io.BytesIO()
        Image.fromarray(array.reshape(-1, *array.shape[2:])).save(buffer, "PNG", compress_level=3)
        return cls(buffer.getvalue(), len(array))

    def get(self) -> np.ndarray:
        strip = np.asarray(Image.open(io.BytesIO(self.data), formats=["PNG"]))
        return strip.reshape(self.frames, -1, *strip.shape[1:])


def write_trajectories(path: Path, trajectories: list[Trajectory]) -> None:
    (path.parent / "media").mkdir(parents=True)
    media = {medium.digest: medium for turns in trajectories for turn in turns for medium in turn.prompt.media}
    for digest, medium in media.items():
        (path.parent / "media" / f"{digest}.png").write_bytes(PngPixels.of(medium.pixels).data)
    with path.open("w", encoding="utf-8") as file:
        for turns in trajectories:
            file.write(json.dumps({"version": VERSION, "steps": [_stored_step(turn) for turn in turns]}) + "\n")


def _stored_step(turn: Turn) -> dict[str, Any]:
    prompt = turn.prompt
    media = [
        {"file": f"media/{item.digest}.png", "original_size": item.original_size, **dataclasses.asdict(item.shape)}
        for item in prompt.media
    ]
    ids = {"prompt_ids": prompt.ids.tolist(), "response_ids": turn.ids.tolist()}
    return {"rendered_prompt": prompt.text, "response": turn.text, **ids, "media": media}


def read_trajectories(path: Path, config: Config, prompt_format: PromptFormat) -> list[Trajectory]:
    reader, trajectories, errors = _TrajectoryReader(path.parent, config, prompt_format), [], []
    try:
        text = decode_text(path.read_bytes())
    except (OSError, UnicodeError) as error:
        raise UserError(f"Cannot read the trajectories in {path}: {reason(error)}.") from None
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                trajectories.append(reader.trajectory(json.loads(line)))
        except KeyError as error:
            errors.append(f"line {number}: it lacks {error}")
        except (BadRow, UserError, OSError, ValueError, TypeError, AttributeError) as error:
            errors.append(f"line {number}: {reason(error)}")
    if errors:
        example = '{"steps": [{"prompt": "...", "response": "..."}]}'
        raise UserError(capped_listing(f"{path} must hold one trajectory per line, such as {example}:", errors, 20))
    return trajectories


class _TrajectoryReader:
    """Builds turns from stored steps, which keep their sampled tokens, or from steps that a user wrote as text."""

    def __init__(self, folder: Path, config: Config, prompt_format: PromptFormat) -> None:
        self.folder, self.config, self.format = folder, config, prompt_format
        stop_ids = end_of_sequence_ids(config.worker.actor.model, prompt_format.tokenizer)
        self.replies = ReplyEncoder(prompt_format, stop_ids)
        self.media: dict[str, Medium] = {}

    def trajectory(self, record: dict[str, Any]) -> Trajectory:
        require_version(record.get("version", VERSION), VERSION, "A trajectory")
        if not record["steps"]:
            raise BadRow("it has no steps")
        return [self._turn(step) for step in record["steps"]]

    def _turn(self, step: dict[str, Any]) -> Turn:
        prompt, ids = self._sampled(step) if "prompt_ids" in step else self._written(step)
        if (tokens := len(prompt.ids)) > self.config.data.max_prompt_length and "prompt_ids" not in step:
            raise BadRow(f"a prompt has {tokens} tokens, over data.max_prompt_length")
        if set(ids) & set(self.format.banned_ids):
            raise BadRow("a response holds a media placeholder")
        return Turn(prompt, np.array(ids, np.int64), np.zeros(len(ids), np.float32), "stop", 0, step["response"])

    def _sampled(self, step: dict[str, Any]) -> tuple[Prompt, list[int]]:
        media, ids = tuple(map(self._stored_medium, step["media"])), np.array(step["prompt_ids"], np.int64)
        positions = self.format.positions(ids, [medium.shape for medium in media])
        return Prompt(step["rendered_prompt"], ids, positions, media), step["response_ids"]

    def _stored_medium(self, entry: dict[str, Any]) -> Medium:
        if (name := entry["file"]) not in self.media:
            shape = MediaShape(entry["kind"], Size(*entry["size"]), tuple(entry["timestamps"]), entry["duration"])
            pixels = PngPixels((self.folder / name).read_bytes(), shape.frames)
            self.media[name] = Medium(Path(name).stem, Size(*entry["original_size"]), shape, pixels)
        return self.media[name]

    def _written(self, step: dict[str, Any]) -> tuple[Prompt, list[int]]:
        """A user's step. Its response ends as the chat template ends the assistant's turn."""
        messages, files = chat_messages(step["prompt"]), step.get("images", [])
        media = [self._image(name) for name in ([files] if isinstance(files, str) else files)]
        ids = [*self.format.tokenize(step["response"]), self.replies.end_of_turn]
        return self.format.build(self.format.render(messages), media), ids

    def _image(self, name: str) -> Medium:
        if name not in self.media:
            medium = image_medium((self.folder / name).read_bytes(), self.config.data, self.format, LocalPixels)
            self.media[name] = dataclasses.replace(medium, pixels=PngPixels.of(medium.pixels))
        return self.media[name]
