"""The page's data for comparing validation prompts between steps or models, within a bound on its size."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from itertools import chain, zip_longest
from typing import Any

from easyr1.data.blobs import Blob, FrameList, described_source, signature_of
from easyr1.data.images import thumbnail
from easyr1.records import MediaRef, MediaShape, Size
from easyr1.tracking.outcomes import PromptOutcome
from easyr1.tracking.samples import jpeg

MOST_SNAPSHOTS = 8
_TEXT_BYTES, _PICTURE_BYTES = 6e6, 6e6
_PICTURE_SECONDS = 8.0  # the page is also written on the way out, when a machine may be about to go
_SIDE, _FRAMES = 640, 4


def comparison_data(snapshots: list[tuple[str, list[PromptOutcome]]]) -> dict[str, Any]:
    """Each prompt once, with its score and responses in each labelled snapshot: a validation, or a model.

    Every prompt has its scores, so the page's counts are whole. Texts and pictures go first to those that changed.
    """
    if len(snapshots) > MOST_SNAPSHOTS:
        last = len(snapshots) - 1
        snapshots = [snapshots[round(index * last / (MOST_SNAPSHOTS - 1))] for index in range(MOST_SNAPSHOTS)]
    # Media at the same places are the same. Only where the snapshots name other places are the files read.
    places = [{str(medium.get("source")) for own in outcomes for medium in own["media"]} for _, outcomes in snapshots]
    identify: Callable[[Any], object] = cache(_signature) if any(each != places[0] for each in places) else repr
    found: dict[tuple[object, ...], dict[int, PromptOutcome]] = {}
    for index, (_, outcomes) in enumerate(snapshots):
        seen: Counter[tuple[object, ...]] = Counter()  # a set may hold a prompt twice
        for outcome in outcomes:
            media = [identify(described_source(each["source"])) for each in outcome["media"] if "source" in each]
            content = (outcome["split"], outcome["question"], outcome["answer"], *media)
            seen[content] += 1
            found.setdefault((*content, seen[content]), {})[index] = outcome

    prompts, pictures, text_bytes = [], _Pictures(), 0
    for own in _by_interest(list(found.values())):
        first = next(iter(own.values()))
        prompt = {name: first[name] for name in ("id", "cells", "key")} | {"set": first["split"].removeprefix("val/")}
        prompt["scores"] = [own[index]["score"] if index in own else None for index in range(len(snapshots))]
        if text_bytes < _TEXT_BYTES:
            prompt |= {"question": first["question"], "answer": first["answer"]}
            shown = [own.get(index) for index in range(len(snapshots))]
            prompt["outcomes"] = [each and {name: each[name] for name in ("count", "responses")} for each in shown]
            text_bytes += len(str(prompt))
            prompt["media"] = [pictures.add(medium) for medium in first["media"]]
        prompts.append(prompt)
    return {"snapshots": [label for label, _ in snapshots], "prompts": prompts, "media": pictures.media}


def _signature(source: Blob | FrameList) -> object:
    """What tells a medium from others, wherever it is stored. For one that is gone, its place has to do."""
    try:
        return tuple(map(signature_of, source.frames if isinstance(source, FrameList) else [source]))
    except OSError:
        return source


def _by_interest(prompts: list[dict[int, PromptOutcome]]) -> Iterator[dict[int, PromptOutcome]]:
    """In turn one that got better, one that got worse, and one that stayed, from the lowest score up."""

    def scores(own: dict[int, PromptOutcome]) -> tuple[float, float]:
        return own[min(own)]["score"] or 0, own[max(own)]["score"] or 0

    better = [own for own in prompts if scores(own)[1] > scores(own)[0]]
    worse = [own for own in prompts if scores(own)[1] < scores(own)[0]]
    same = sorted((own for own in prompts if scores(own)[1] == scores(own)[0]), key=scores)
    return filter(None, chain.from_iterable(zip_longest(better, worse, same)))


class _Pictures:
    """The prompts' media, each once, read from where they are stored for as long as the budgets last."""

    def __init__(self) -> None:
        self.media: list[dict[str, Any]] = []
        self._index_of: dict[str, int] = {}
        self._bytes, self._deadline = 0, time.monotonic() + _PICTURE_SECONDS

    def add(self, medium: dict[str, Any]) -> int:
        """The medium's index in `media`. `medium` is as a reward gets it."""
        if (key := str(medium)) not in self._index_of:
            self._index_of[key] = len(self.media)
            times = medium.get("timestamps", [0.0])
            sizes = {"size": medium["resized_size"], "original_size": medium["original_size"]}
            self.media.append(
                {"kind": medium["kind"], **sizes, "frame_count": len(times), "frames": self._frames(medium)}
            )
        return self._index_of[key]

    def _frames(self, medium: dict[str, Any]) -> list[dict[str, Any]]:
        if self._bytes > _PICTURE_BYTES or time.monotonic() > self._deadline or "source" not in medium:
            return []
        times, side = medium.get("timestamps", [0.0]), _SIDE if medium["kind"] == "image" else _SIDE // 2
        count = min(_FRAMES, len(times))
        times = [times[round(index * (len(times) - 1) / max(count - 1, 1))] for index in range(count)]
        shape = MediaShape(medium["kind"], Size(*medium["resized_size"]), tuple(times))
        ref = MediaRef(described_source(medium["source"]), Size(*medium["original_size"]), shape)
        pictures = thumbnail(ref, side, count)
        frames = [{"time": at, "jpeg": jpeg(picture, side)} for at, picture in zip(times, pictures, strict=False)]
        self._bytes += sum(len(frame["jpeg"]) for frame in frames)
        return frames
