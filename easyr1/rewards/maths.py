"""Whether an answer is right, as a careful teacher would say. The shipped maths rewards share this, and yours may.

math-verify compares expressions. But it drops whatever text follows one, takes the end of a chain of equations, and
reads a name as a product and a time as a ratio. So it gets only what is left once those have been dealt with here.
It needs the `rewards` extra.
"""

import functools
import re
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

from math_verify import LatexExtractionConfig, parse, verify

from easyr1.rewards.answers import chosen_option, last_boxed, without_lead_in

_EXTRACTION = LatexExtractionConfig()
_EXTRACTION = replace(_EXTRACTION, normalization_config=replace(_EXTRACTION.normalization_config, units=False))
_LONGEST = 1000  # characters. A longer text is no answer, and could take seconds to parse.
_TEXT = re.compile(r"\\(?:text(?:bf|it|rm|normal)?|mathrm|mathbf|mbox)\s*\{([^{}]*)\}")
_SPACING = re.compile(r"\\[,;:! ]|\\q?quad|~")
_LOOSE_SPACE = re.compile(r"(?<=\W) | (?=\W)")
_DEGREES = re.compile(r"\^\s*\{?\s*\\circ\s*\}?|\\degree|\u00ba")
_NAMED = re.compile(r"(\\angle|\u2220|\\triangle|\u25b3|\\overrightarrow|\\vec)\s*(?:\{([A-Z]{2,4})\}|([A-Z]{2,4})\b)")
_CLOCK = re.compile(r"0?(\d{1,2}(?::[0-5]\d){1,2})")
_RANGE = re.compile(r"\d+(?:\.\d+)?(?:\s*(?:--?|\u2013|to)\s*\d+(?:\.\d+)?)+")
_HEDGE = re.compile(r"\b(?:or|not|either|maybe|perhaps|possibly|unless)\b", re.IGNORECASE)
_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}  # as powers of ten
# Each unit's spellings, in lower case and singular, with what it measures and its size.
_UNIT_TABLE = {
    "mm millimeter millimetre": ("length", "0.001"),
    "cm centimeter centimetre": ("length", "0.01"),
    "dm decimeter decimetre": ("length", "0.1"),
    "m meter metre": ("length", "1"),
    "km kilometer kilometre": ("length", "1000"),
    "in inch inche": ("length", "0.0254"),
    "ft foot feet": ("length", "0.3048"),
    "yd yard": ("length", "0.9144"),
    "mi mile": ("length", "1609.344"),
    "mg milligram": ("mass", "0.001"),
    "g gram": ("mass", "1"),
    "kg kilogram": ("mass", "1000"),
    "lb pound": ("pounds", "1"),
    "s sec second": ("time", "1"),
    "min minute": ("time", "60"),
    "h hr hour": ("time", "3600"),
    "ml milliliter millilitre": ("volume", "0.001"),
    "l liter litre": ("volume", "1"),
    "\u00b0 deg degree": ("angle", "1"),
    "% percent percentage": ("percent", "1"),
    "am": ("morning", "1"),
    "pm": ("afternoon", "1"),
    "unit": ("", "1"),
}
_UNITS = {name: (kind, Fraction(size)) for names, (kind, size) in _UNIT_TABLE.items() for name in names.split()}
_POWERS = {"square": 2, "sq": 2, "squared": 2, "cubic": 3, "cubed": 3}
# A value, and then words that may have a power. Words that the answer itself set as text follow a NUL.
_QUANTITY = re.compile(
    r"(.*?[\d})\]]|.*?\\pi)(\s*\x00?\s*)([%\u00b0a-z][%\u00b0a-z./\s\x00]*?)(?:\^\{?([23])\}?)?", re.I
)


class _Quantity(NamedTuple):
    value: str  # LaTeX
    kind: str = ""  # what its unit measures, or for an unknown unit its name. Empty if it has none.
    size: Fraction = Fraction(1)


@functools.lru_cache(maxsize=1024)  # many of a group's answers are the same
def is_equivalent(answer: str, truth: str) -> bool:
    """Whether the answer says what the truth does. A unit on one side only makes no difference.

    math-verify's timeout is not an `Exception`. It escapes, so that the response counts as a failure and not as wrong.
    """
    if max(len(answer), len(truth)) > _LONGEST:
        return answer.strip() == truth.strip()
    answer, truth = _tidied(answer), _tidied(truth)
    answer_text, truth_text = _as_text(answer), _as_text(truth)
    if not answer_text or not truth_text:
        return False
    if _LOOSE_SPACE.sub("", answer_text) == _LOOSE_SPACE.sub("", truth_text):
        return True
    if re.fullmatch(r"[A-J]|\([A-J]\)", truth_text):
        return chosen_option(answer_text) == chosen_option(truth_text)
    if _is_words(truth):
        return answer_text.casefold() == truth_text.casefold()
    is_list = bool(re.search(r",|\\pm|\\cup|\b(?:or|and)\b", truth_text))
    if _HEDGE.search(answer_text) and not is_list:
        return False
    given, gold = _quantity(answer), _quantity(truth)
    if given.kind and gold.kind:
        return given.kind == gold.kind and _same_value(_times(given.value, given.size / gold.size), gold.value)
    if _same_value(given.value, gold.value):
        return True
    hundredth = {"percent": Fraction(1, 100)}  # 12.5% is 12.5 with a unit, and it is also 0.125
    values = (_times(each.value, hundredth.get(each.kind, Fraction(1))) for each in (given, gold))
    return "percent" in (given.kind, gold.kind) and _same_value(*values)


def _tidied(text: str) -> str:
    """The answer without its delimiters, spacing and full stop. A NUL stands before each part that was set as text."""
    text = without_lead_in((last_boxed(text) or text).replace("\x00", ""))
    text = re.sub(r"\\?\$|(?<!\\)\\[()\[\]]|\*\*", "", text.replace("\\%", "%"))
    text = re.sub(r"(?<=\d)(?:\\[,!]|,\\!|\{,\})\s*(?=\d{3})", "", text)  # between thousands
    text = _DEGREES.sub("\u00b0", text).replace("\u00b2", "^2").replace("\u00b3", "^3")
    text = _TEXT.sub(lambda part: f"\x00{part[1]}", _SPACING.sub(" ", text.replace("\\\\", "\\\\{}")))
    return re.sub(r"(?<!\.)[.\u3002]$", "", " ".join(text.replace("\\\\{}", "\\\\").split())).strip()


def _as_text(text: str) -> str:
    return " ".join(text.replace("\x00", " ").split())


def _is_words(truth: str) -> bool:
    """Whether the truth is in words. A short run of capitals, or of letters in their order, is a name or a product."""
    text = _as_text(truth)
    if not re.fullmatch(r"[^\W\d_]{2}[^\d\\=+^_{}()/,<>*]*", text):
        return False
    is_product = text.isalpha() and text.isascii() and len(text) <= 4 and (text.isupper() or list(text) == sorted(text))
    return text.casefold() in ("yes", "no", "true") or not is_product or (truth[0] == "\x00" and not text.isupper())


def _quantity(text: str) -> _Quantity:
    """Split off the unit. A word such as `million` belongs to the value."""
    match = _QUANTITY.fullmatch(text)
    if match is None or _HEDGE.search(match[3]):
        return _Quantity(_as_text(text))
    value, gap, power = _as_text(match[1]), match[2], int(match[4] or 1)
    unit = _as_text(match[3].replace(".", "").replace("\u00b0", "\u00b0 ")).lower().replace(" per ", "/")
    words = re.sub("[a-z]+", _short_name, unit).split()
    first = words[0].partition("/")[0]
    is_known = first in (*_UNITS, *_SCALES, *_POWERS)
    if "\x00" in gap:
        is_unit = words not in (["e"], ["i"])
    else:  # `8 m` is a length and `8m` a product
        is_unit = (is_known and (len(unit) > 1 or not unit.isalpha() or bool(gap))) or (bool(gap) and len(first) > 3)
    if not is_unit:
        return _Quantity(_as_text(text))
    while words and words[0] in _SCALES:
        value = _times(value, Fraction(10 ** _SCALES[words.pop(0)]))
    power = max([power, *(_POWERS[word] for word in words if word in _POWERS)])
    name = " ".join(word for word in words if word not in _POWERS)
    kind, size = _UNITS.get(name, (name, Fraction(1)))
    return _Quantity(value, kind if power == 1 or not kind else f"{kind}^{power}", size**power)


def _short_name(word: re.Match[str]) -> str:
    """One spelling for each word of a unit: `m` for `meters`, and for any other its singular."""
    spellings = {word[0], word[0].removesuffix("s")} if len(word[0]) > 2 else {word[0]}
    return next((names.split()[0] for names in _UNIT_TABLE if spellings & {*names.split()}), min(spellings))


def _times(value: str, factor: Fraction) -> str:
    if factor == 1:
        return value
    name, equals, number = re.sub(r"(?<=\d),(?=\d{3})", "", value).rpartition("=")
    return f"{name}{equals}({number}) \\cdot \\frac{{{factor.numerator}}}{{{factor.denominator}}}"


def _same_value(answer: str, truth: str) -> bool:
    if answer == truth:
        return True
    clocks = [_CLOCK.fullmatch(text) for text in (answer, truth)]
    if clocks[0] and clocks[1]:
        return clocks[0][1] == clocks[1][1]
    if _RANGE.fullmatch(truth):  # or a date, or a score. It is no difference.
        ends = ([float(end) for end in re.findall(r"[\d.]+", text)] for text in (answer, truth))
        return bool(_RANGE.fullmatch(answer)) and next(ends) == next(ends)
    answer, truth = _as_latex(answer), _as_latex(truth)
    if "=" in truth or "=" not in answer or re.search(r"[,<>]|\\[lgn]e", answer):
        return _verified(answer, truth)
    # In `x = 2 + 3 = 5` every link must hold, and only a name is let off.
    *steps, result = re.split(r"=|\\approx", answer)
    truth_is_number = not _has_letters(truth)
    claims = [step for index, step in enumerate(steps) if not (_has_letters(step) and (truth_is_number or not index))]
    if "\\approx" in answer:  # the exact value or its rounding may be what was asked for
        return any(_verified(claim, truth) for claim in [*claims[-1:], result])
    return all(_verified(claim, truth) for claim in [result, *claims])


def _has_letters(latex: str) -> bool:
    operators = r"\\(?:[dt]?frac|sqrt|cdot|times|div|left|right|pi|circ|binom)"
    return bool(re.search("[A-Za-z]", re.sub(operators, "", latex)))


def _as_latex(text: str) -> str:
    """The value for math-verify, with `or` and `and` as commas, and one symbol for each named angle or figure."""

    def symbol(named: re.Match[str]) -> str:
        kind = {"\u2220": "\\angle", "\u25b3": "\\triangle", "\\vec": "\\overrightarrow"}.get(named[1], named[1])
        points = named[2] or named[3]
        points = min(points, points[::-1]) if kind == "\\angle" else points
        return f"\\theta_{{{len(kind)}{''.join(str(ord(point)) for point in points)}}}"

    text = re.sub(r",?\s*\b(?:or|and)\b", ",", _NAMED.sub(symbol, text))
    return text.replace("\u00b0", "^\\circ").replace("%", "\\%")


def _verified(answer: str, truth: str) -> bool:
    try:
        gold, given = (parse(f"\\boxed{{{text}}}", [_EXTRACTION], raise_on_error=True) for text in (truth, answer))
        return verify(gold, given, raise_on_error=True)
    except Exception:
        return False
