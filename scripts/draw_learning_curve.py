"""Draw the README's curve from a run of examples/config.yaml: python scripts/draw_learning_curve.py RUN"""

import json
import sys
from pathlib import Path

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 640, 260, 44, 620, 36, 222
SERIES = (
    ("reward", "accuracy", "training batch", "#a9b4c2", 1.5),
    ("val", "accuracy_reward", "held out", "#1f6feb", 3),
)


def draw(lines: list[dict]) -> str:
    last = lines[-1]["step"]

    def place(step: float, value: float) -> tuple[float, float]:
        return round(LEFT + (RIGHT - LEFT) * step / last, 1), round(BOTTOM - (BOTTOM - TOP) * value, 1)

    parts = [f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>', f'<text x="{LEFT}" y="20">Accuracy</text>']
    for value in (0, 0.25, 0.5, 0.75, 1):
        y = place(0, value)[1]
        parts.append(f'<path d="M{LEFT} {y}H{RIGHT}" stroke="#e4e8ec"/><text x="8" y="{y + 4}">{value:.2f}</text>')
    for step in range(0, last + 1, 5):
        label = step or "step 0"
        parts.append(f'<text x="{place(step, 0)[0]}" y="{BOTTOM + 20}" text-anchor="middle">{label}</text>')
    for index, (section, name, label, colour, width) in enumerate(SERIES):
        points = " ".join(
            "{},{}".format(*place(each["step"], each[section][name])) for each in lines if section in each
        )
        stroke, x = f'fill="none" stroke="{colour}" stroke-width="{width}"', 390 + 140 * index
        parts.append(f'<polyline points="{points}" {stroke}/>')
        parts.append(f'<path d="M{x} 16h20" {stroke}/><text x="{x + 26}" y="20">{label}</text>')
    frame = f'xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" font-family="sans-serif"'
    return "\n".join([f'<svg {frame} font-size="13" fill="#333">', *parts, "</svg>\n"])


if __name__ == "__main__":
    log = Path(sys.argv[1], "experiment_log.jsonl").read_text().splitlines()
    (Path(__file__).parents[1] / "docs" / "learning_curve.svg").write_text(draw([json.loads(each) for each in log]))
