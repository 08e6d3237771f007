"""Text for a terminal."""

from collections.abc import Mapping


def printable(text: str, most: int | None = None, keep_lines: bool = False) -> str:
    """Control characters are escaped, so that data cannot drive the terminal. A long text loses its middle."""
    if most and len(text) > most:
        text = f"{text[: most // 2]} [... {len(text) - most:,} characters ...] {text[-(most // 2) :]}"
    return "".join(each if each.isprintable() or (keep_lines and each == "\n") else ascii(each)[1:-1] for each in text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def scores_in_words(scores: Mapping[str, float] | None) -> str:
    if scores is None:
        return "could not be scored"
    return ", ".join(f"{printable(name)} {value:.4g}" for name, value in scores.items())
