"""A reward that never ties a group, so that no trainer can skip any work."""


def score(items: list[dict], tied_share: float = 0.0, n: int = 8) -> list[float]:
    """`tied_share` of the groups tie after all, for measuring what skipping them gives."""
    return [0.0 if (index // n % 4) < 4 * tied_share else float(index % 2) for index in range(len(items))]
