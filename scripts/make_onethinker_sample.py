"""Draws examples/onethinker/: two pictures, one clip, and a row for each of OneThinker's task types."""

import argparse
import json
from pathlib import Path
from typing import Any

import av
from PIL import Image, ImageDraw

SIDE = 128
FPS, SECONDS = 2, 4
SQUARE = [125, 250, 500, 625]  # boxes are on OneThinker's 0..1000 scale
CIRCLES = [[625, 125, 875, 375], [625, 625, 875, 875]]
APPEARS = 1  # the second at which the clip's square enters


def moving_square(second: float) -> list[int]:
    left = round(125 + 250 * (second - APPEARS))
    return [left, 375, left + 250, 625]


def draw(squares: list[list[int]], circles: list[list[int]], text: str = "") -> Image.Image:
    image = Image.new("RGB", (SIDE, SIDE), "white")
    canvas = ImageDraw.Draw(image)
    for shape, boxes, colour in ((canvas.rectangle, squares, "red"), (canvas.ellipse, circles, "blue")):
        for box in boxes:
            shape([side * SIDE / 1000 for side in box], fill=colour)
    canvas.text((SIDE / 2, SIDE / 2), text, fill="black", anchor="mm", font_size=36)
    return image


def write_clip(path: Path) -> None:
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=FPS, width=SIDE, height=SIDE, pix_fmt="yuv420p")
        for second in (frame / FPS for frame in range(FPS * SECONDS)):
            image = draw([moving_square(second)] if second >= APPEARS else [], [])
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode())


def mask_hints(box: list[int]) -> dict[str, Any]:
    left, top, right, bottom = box
    on = [[left + (right - left) * step // 4, top + (bottom - top) * step // 4] for step in (1, 2, 3)]
    return {"boxes": box, "positive_points": on, "negative_points": [[50, 50], [500, 950], [950, 50]]}


def rows() -> list[dict[str, Any]]:
    track = {str(second): moving_square(second) for second in range(APPEARS, SECONDS)}
    span = [APPEARS, SECONDS]
    table = [
        ("shapes.png", "multiple choice", "What colour is the square?", "B"),
        ("shapes.png", "numerical", "How many circles are there?", "2"),
        ("shapes.png", "regression", "What percentage of the picture does the square cover?", "14"),
        ("shapes.png", "math", "What fraction of the shapes are circles?", "\\frac{2}{3}"),
        ("shapes.png", "spatial grounding", "Where is the square?", {"boxes": SQUARE}),
        ("shapes.png", "segmentation", "Mark the square.", mask_hints(SQUARE)),
        ("sign.png", "OCR", "What does the sign say?", "STOP"),
        ("square.mp4", "open-ended", "What happens?", "A red square moves to the right."),
        ("square.mp4", "temporal grounding", "When is the square in view?", {"time": span}),
        ("square.mp4", "spatial-temporal grounding", "When and where is the square?", {"time": span, "boxes": track}),
        ("square.mp4", "tracking", "Follow the square.", {"boxes": track}),
        ("square.mp4", "segmentation", "Mark the square.", {"time": 2, **mask_hints(track["2"])}),
    ]
    return [row(number, *fields) for number, fields in enumerate(table, start=1)]


def row(number: int, file: str, task: str, question: str, answer: Any) -> dict[str, Any]:
    kind = "video" if file.endswith(".mp4") else "image"
    return {
        "problem_id": number,
        "problem_type": task,
        "data_type": kind,
        "problem": f"<{kind}>{question}",
        "options": ["A. Green", "B. Red", "C. Blue"] if task == "multiple choice" else [],
        "answer": f"<answer>{answer if isinstance(answer, str) else json.dumps(answer)}</answer>",
        "images": [file] if kind == "image" else [],
        "videos": [file] if kind == "video" else [],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path(__file__).parents[1] / "examples/onethinker")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    draw([SQUARE], CIRCLES).save(folder / "shapes.png")
    draw([], [], "STOP").save(folder / "sign.png")
    write_clip(folder / "square.mp4")
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows()))


if __name__ == "__main__":
    main()
