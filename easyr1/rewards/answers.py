"""Finding the answer in a response, and the option that an answer chooses. Reward scripts may import these."""

import re

_LEAD_IN = re.compile(r"(?:the |final |correct |right )*(?:answer|option|choice)\b(?: is)?[\s:*]*", re.IGNORECASE)
_OPTION = re.compile(r"\(([A-Za-z])\)[.:]?(.*)|\[([A-Za-z])\](.*)|([A-Za-z])(?:[.):](\s.*)?)?", re.DOTALL)
# In what follows the letter: another label, a bare letter, or a second choice.
_ANOTHER_OPTION = re.compile(r"(?:^|\W)[A-J][.):](?!\S)|^\W*(?:(?:and|or)\W+)?[A-J](?:\W+[A-J])*\W*$|\bor\W+[A-J]\b")


def last_boxed(text: str) -> str | None:
    r"""The content of the text's last `\boxed{}`, or None if there is none or its braces do not close."""
    _, found, rest = text.rpartition("\\boxed{")
    depth = 1
    for token in re.finditer(r"\\.|[{}]", rest if found else ""):  # an escaped brace is not a group's
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if depth == 0:
            return rest[: token.start()]
    return None


def without_lead_in(answer: str) -> str:
    """The answer without an opening such as `Answer:` or `The correct option is`."""
    answer = answer.strip().lstrip("*")
    while (lead_in := _LEAD_IN.match(answer)) and lead_in.end() < len(answer):
        answer = answer[lead_in.end() :]
    return answer


def chosen_option(answer: str) -> str | None:
    """The capital letter that an answer chooses, as in `B`, `(B)` or `B. dog`. None if it names none, or several."""
    option = _OPTION.fullmatch(without_lead_in(answer.replace("*", "")).rstrip(" ."))
    if option is None:
        return None
    letter, *rest = (part for part in option.groups() if part is not None)
    return None if _ANOTHER_OPTION.search("".join(rest)) else letter.upper()
