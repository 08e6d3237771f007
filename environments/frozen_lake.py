"""Gymnasium's FrozenLake, seen as a picture. Goes with examples/agents/frozen_lake.yaml."""

import re
from collections.abc import Sequence
from typing import Any

from PIL import Image, ImageDraw
from replies import action_in

from easyr1.messages import UserError

try:
    from gymnasium.envs.toy_text.frozen_lake import FrozenLakeEnv, generate_random_map
except ImportError as error:
    raise UserError(f'{error}. In easyr1\'s folder, `pip install ".[frozenlake]"` brings it.') from None

COLOURS = {"S": "white", "F": "white", "H": "black", "G": "limegreen"}


class FrozenLake:
    def __init__(
        self,
        size: int = 4,
        frozen_share: float = 0.8,
        slip: float = 0.0,
        cell_pixels: int = 32,
        actions: Sequence[str] = ("left", "down", "right", "up"),
    ) -> None:
        self.words = [str(word).strip().lower() for word in actions]
        for name, value, sound, mend in (
            ("size", size, isinstance(size, int) and size >= 2, "a whole number of 2 or more"),
            # The generator draws maps until one has a path, which on thin ice takes for ever.
            ("frozen_share", frozen_share, 0.5 <= frozen_share <= 1, "a share from 0.5 to 1"),
            ("slip", slip, not isinstance(slip, bool) and 0 <= slip <= 1, "a probability (Gymnasium's is 0.667)"),
            ("cell_pixels", cell_pixels, isinstance(cell_pixels, int) and cell_pixels >= 4, "4 or more"),
            ("actions", actions, len(self.words) == len({*self.words} - {""}) == 4, "words for left, down, right, up"),
        ):
            if not sound:
                raise UserError(f"worker.agent.kwargs.{name} is {value!r}. Give {mend}.")
        self.size, self.frozen_share, self.slip, self.cell_pixels = size, frozen_share, slip, cell_pixels
        # Single letters count anywhere, since a byte-level model does not write spaces around them.
        choices = (re.escape(word) if len(word) == 1 else rf"(?<!\w){re.escape(word)}(?!\w)" for word in self.words)
        self.pattern = re.compile("|".join(choices))

    def reset(self, *, seed: int, options: dict[str, Any]) -> tuple[Image.Image, dict[str, Any]]:
        if options.get("map") is not None:
            self.rows = read_map(options["map"])
        else:
            map_seed = seed if options.get("seed") is None else int(options["seed"])
            self.rows = generate_random_map(self.size, self.frozen_share, map_seed)
        self.lake = FrozenLakeEnv(desc=self.rows, is_slippery=self.slip > 0, success_rate=1 - self.slip)
        self.place, _ = self.lake.reset(seed=seed)
        self.ice = draw_map(self.rows, self.cell_pixels)
        return self.picture(), {}

    def step(self, action: str) -> tuple[Image.Image, float, bool, bool, dict[str, Any]]:
        word = self.pattern.search(action_in(action).lower())
        reward, ended = 0, False
        if word:
            self.place, reward, ended, _, _ = self.lake.step(self.words.index(word[0]))
        return self.picture(), float(reward), ended, False, {"valid": bool(word), "scores": {"success": float(reward)}}

    def picture(self) -> Image.Image:
        image, cell = self.ice.copy(), self.cell_pixels
        row, column = divmod(self.place, len(self.rows[0]))
        ImageDraw.Draw(image).circle(((column + 0.5) * cell, (row + 0.5) * cell), 0.33 * cell, fill="red")
        return image


def read_map(cell: str | Sequence[str]) -> list[str]:
    rows = cell.replace("/", " ").split() if isinstance(cell, str) else list(cell)
    tiles = "".join(rows)
    if len({*map(len, rows)}) != 1 or {*tiles} - {*COLOURS} or tiles.count("S") != 1 or "G" not in tiles:
        raise UserError(
            f"The row's `map` is {cell!r}. Write rows of equal length, as in SF/HG, with one S (start), "
            "a G (goal), and otherwise F (ice) and H (hole)."
        )
    return rows


def draw_map(rows: list[str], cell: int) -> Image.Image:
    image = Image.new("RGB", (len(rows[0]) * cell, len(rows) * cell))
    draw = ImageDraw.Draw(image)
    for row, tiles in enumerate(rows):
        for column, tile in enumerate(tiles):
            left, top = column * cell, row * cell
            draw.rectangle((left, top, left + cell - 1, top + cell - 1), fill=COLOURS[tile], outline="lightsteelblue")
    return image
