"""Loss averaging as a weight per token, so that no split into micro-batches or ranks can change it."""


def token_weight(mode: str, length: int, total_tokens: int, total_responses: int, max_response_length: int) -> float:
    """The weight of each token of a response of this length. The totals are those of the whole mini-batch."""
    divisors = {
        "token": total_tokens,
        "seq": total_responses * length,
        "constant": total_responses * max_response_length,
    }
    return 1 / max(divisors[mode], 1)
