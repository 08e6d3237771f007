"""Finds the part of a model's reply that states its action."""

import re

BLOCK = re.compile(r"<(action|answer)>(.*?)(?:</\1>|\Z)", re.DOTALL | re.IGNORECASE)


def action_in(reply: str) -> str:
    """The first action or answer block after the reasoning, or else all that follows the reasoning."""
    said = reply.rpartition("</think>")[2].partition("<think>")[0]  # unfinished reasoning names no action
    block = BLOCK.search(said)
    return (block[2] if block else said).strip()
