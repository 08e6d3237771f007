"""The shipped rewards against tables of right answers in other spellings, near misses and hedges (model-labelled)."""

import json

import pytest

# The truth, the answers that are right, and those that are wrong.
MATHS = [
    ("8", ["8.", "8.0", "x = 8", r"8 \text{ cm}^2", "8 cm", r"\frac{16}{2}", r"x = 3 + 5 = 8", r"\$8"], ["80", "-8"]),
    ("8", ["AB = CD = 8", r"8 \text{ apples}", "The answer is 8"], ["8x", "7 = 8", "8, 9", r"8 \text{ million}"]),
    (
        "8",
        [],
        [r"8 \text{ or 9}", r"7 \text{ or } 8", r"8 \text{ (or 9)}", r"\text{not } 8", r"8 \text{ and 9}", "8 or 9"],
    ),
    (
        r"8 \text{ cm}^2",
        ["8", "8 cm²", r"8\,\mathrm{cm}^{2}", "8 square centimeters"],
        [r"8 \text{ cm}", r"8 \text{ m}^2"],
    ),
    (r"5 \text{ m}", ["5 meters", r"500 \text{ cm}", "5"], [r"5 \text{ cm}", r"5 \text{ kg}", "5 km"]),
    (r"3 \text{ m/s}", ["3 meters per second", "3"], [r"3 \text{ km/h}"]),
    (r"5 \text{ million}", ["5,000,000", "5 million", r"5 \times 10^6"], [r"5 \text{ billion}", "5"]),
    ("12.5", [r"12.5\%", "12.5%", r"\frac{25}{2}"], ["12.6", "1.25"]),
    (r"12.5\%", ["12.5", "0.125", r"\frac{1}{8}", "12.5 percent"], [r"0.125\%", r"125\%"]),
    (
        "45",
        ["45°", r"45^\circ", r"45^{\circ}", "45 degrees", r"\angle ABC = 45^\circ"],
        ["135°", r"45^\circ \text{ or } 135^\circ"],
    ),
    ("625", ["625.", "5^4", "**625**"], ["62.5", "6.25"]),
    ("1000", ["1,000", "1{,}000", r"1\,000", "10^3"], ["1.000", "100"]),
    ("1:15", ["01:15", r"1:15 \text{ pm}"], ["2:30", "1:50"]),
    ("1:15 pm", ["1:15 P.M.", "1:15"], ["1:15 am"]),
    ("1:2", ["2:4", r"\frac{1}{2}"], ["2:1"]),
    ("20-30", ["20 to 30", "20 - 30"], ["10-20", "-10", "30-20"]),
    (r"\angle ABC", [r"\angle CBA", "∠ABC"], [r"\angle BCA", r"\angle BAC"]),
    (r"\triangle ABC", [r"\triangle{ABC}"], [r"\triangle ABD", r"\angle ABC"]),
    ("AB", ["BA"], ["AC"]),
    (r"\frac{\sqrt{3}}{2}", [r"\sqrt{3}/2", r"\dfrac{\sqrt3}{2}", r"\frac{\sqrt{3}}{2} \approx 0.87"], [r"\sqrt{3}"]),
    (r"2\pi", [r"2 \pi \text{ cm}", r"\pi \cdot 2"], [r"\pi", "2"]),
    ("2x + y", ["y + 2x", "z = 2x + y"], ["x + 2y", "2x"]),
    ("y = 2x + 1", ["y = 1 + 2x"], ["y = 2x - 1"]),
    ("xy", ["yx"], ["x + y"]),
    ("2m", [r"m \cdot 2"], ["2"]),
    ("1, 2", ["2, 1", r"1 \text{ or } 2", r"x = 1 \text{ and } x = 2"], ["1", "1, 2, 3", r"1, 2 \text{ or 3}"]),
    ("(1, 2]", [r"\left(1, 2\right]"], ["[1, 2]", "(1, 2)"]),
    (r"x \leq 3", [r"3 \geq x"], ["x < 3"]),
    (
        r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}",
        [r"\begin{pmatrix}1\\2\end{pmatrix}"],
        [r"\begin{pmatrix} 2 \\ 1 \end{pmatrix}"],
    ),
    ("cat", ["Cat.", r"\text{cat}"], ["act", "cat or dog"]),
    ("No", ["no"], ["on", "Yes", "Yes or No"]),
]
OPTIONS = [
    (
        "B",
        ["B.", "(B)", "b", "B. dog", "B) 45", "Answer: B", "**B**", "Option B", "B. A dog"],
        ["A", "BC", "B or C", "Bird"],
    ),
    (
        "D",
        ["D. Both A and B", "D. Vitamin C."],
        ["A=B=C=D", "A, B, C, D", "D, A", "D. A. B. C.", "(D) or (A)", "not D"],
    ),
]
LATEX_OPTIONS = [("D", [r"\text{D}", r"\textbf{(D)}\ 12"], [r"D \text{ or A, B, C}", r"\text{D or A}"])]


def verdicts(table):
    return [
        (truth, answer, right)
        for truth, *lists in table
        for right, own in zip((1, 0), lists, strict=True)
        for answer in own
    ]


def given(response, truth, **fields):
    return {"response": response, "ground_truth": truth, "response_length": 1, "data_type": "image", **fields}


@pytest.fixture(scope="module")
def accuracy(shipped):
    math, dapo, r1v, exact, onethinker = map(shipped, ("math", "dapo", "r1v", "exact_match", "onethinker"))
    tagged = "<think>a</think><answer>{}</answer>".format
    return {
        "math": lambda truth, answer: math([given(rf"\boxed{{{answer}}}", truth)])[0]["accuracy"],
        "dapo": lambda truth, answer: dapo([given(f"Answer: {answer}", truth)], 9, 0)[0]["accuracy_normalized"],
        "r1v": lambda truth, answer: r1v(given(tagged(answer), truth))["accuracy"],
        "exact_match": lambda truth, answer: exact(given(answer, truth))["accuracy"],
        **{
            kind: lambda truth, answer, kind=kind: onethinker([given(tagged(answer), truth, problem_type=kind)])[0][
                "accuracy"
            ]
            for kind in ("MATH", "multiple choice", "spatial grounding")
        },
    }


def misjudged(judge, table):
    return [(truth, answer, right) for truth, answer, right in verdicts(table) if judge(truth, answer) != right]


@pytest.mark.parametrize("reward", ["math", "dapo", "r1v", "MATH"])
def test_maths(accuracy, reward):
    assert misjudged(accuracy[reward], [*MATHS, *OPTIONS, *LATEX_OPTIONS]) == []


def test_options(accuracy):
    assert misjudged(accuracy["multiple choice"], [*OPTIONS, *LATEX_OPTIONS]) == []


def test_exact_match(accuracy):
    table = [
        ("['red', 'crimson']", ["red", "Crimson.", r"\boxed{red}", "Answer: red"], ["blue", "red or blue", "r"]),
        ("[1, 2]", ["[1, 2]"], ["1", "2"]),
        ("B", [r"\boxed{B}", r"So \boxed{\text{B}}."], [r"\boxed{B or C}"]),
        ("A", ["A."], ["A dog"]),
        ("answer key", ["Answer key"], ["key"]),
    ]
    assert misjudged(accuracy["exact_match"], [*OPTIONS, *table]) == []


def test_a_box_counts_as_qwens_models_write_it(accuracy):
    box, other = {"bbox_2d": [10, 20, 30, 40], "label": "cat"}, {"bbox_2d": [0, 0, 5, 5]}
    right = ['```json\n{"boxes": [10, 20, 30, 40]}\n```', json.dumps(box), f"```json\n{json.dumps([box])}\n```"]
    table = [('{"boxes": [10, 20, 30, 40]}', right, [json.dumps(other), json.dumps([box, other])])]
    assert misjudged(accuracy["spatial grounding"], table) == []
