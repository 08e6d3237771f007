import json

import pytest

from easyr1.messages import UserError

# The response says what the function does.
OBEY = """
import ctypes, os, re, sys

def obey(one):
    match one["response"]:
        case "raise": raise KeyError("odd response")
        case "exit": sys.exit(1)
        case "die": os._exit(7)
        case "segfault": ctypes.string_at(0)
        case "hang": re.match("(a+)+$", "a" * 99 + "!")
        case "none": return None
    return float(one["response"])

def sequential(one): return obey(one)
def batch(inputs): return [obey(one) for one in inputs]
async def async_sequential(one): return obey(one)
async def async_batch(inputs): return batch(inputs)
"""
STYLES = ["sequential", "batch", "async_sequential", "async_batch"]


def obeying(start_pool, style, **settings):
    return start_pool(f"{OBEY}\nmain = {style}", reward_type=style.removeprefix("async_"), **settings)


def submit(pool, *groups, **fields):
    inputs = [[{"response": str(response), **fields} for response in group] for group in groups]
    return pool.submit(inputs, [f"train.jsonl line {line}" for line in range(1, len(groups) + 1)])


def overall(pool, *groups, **fields):
    return [[scores and scores["overall"] for scores in group] for group in submit(pool, *groups, **fields).result()]


@pytest.mark.parametrize("style", STYLES)
def test_only_the_bad_response_is_left_out(start_pool, said, style):
    pool = obeying(start_pool, style, max_failure_share=1.0)
    assert overall(pool, [1, 2], [], [3]) == [[1, 2], [], [3]]
    assert overall(pool) == []
    for bad in ["raise", "exit", "nan", "-inf", "none"]:
        assert overall(pool, [1, 2], [3, bad, 4], [bad]) == [[1, 2], [3, None, 4], [None]]
    assert overall(pool, [1, "die", 2]) == [[1, None, 2]]
    assert "line 2, response 'raise'" in said[0] and "KeyError: 'odd response'" in said[0]
    assert "exit code 7" in said[-1]
    assert sum("KeyError" in message for message in said) == 1


@pytest.mark.parametrize("style", ["sequential", "batch"])
def test_an_endless_loop_costs_one_response(start_pool, said, style):
    pool = obeying(start_pool, style, timeout=1.0)
    assert overall(pool, [1], ["hang", 2]) == [[1], [None, 2]]
    assert "no result in 1 s (see worker.reward.timeout)" in said[0]
    assert overall(pool, [3]) == [[3]]


def test_a_hung_batch_is_split_before_its_whole_allowance(start_pool):
    pool = obeying(start_pool, "batch", timeout=1.0)
    valid = [[1] * 5000]  # with these, the allowance would outlast the test's own limit
    assert overall(pool, *valid) == valid
    assert overall(pool, *valid, ["hang"]) == [*valid, [None]]


def test_a_segfault_is_named(start_pool, said):
    assert overall(obeying(start_pool, "sequential"), ["segfault"]) == [[None]]
    assert "signal 11" in said[0]


@pytest.mark.parametrize("reward_type", ["sequential", "batch"])
def test_the_timeout_grows_with_the_call(start_pool, tmp_path, reward_type):
    source = """
        import time
        def main(given, calls):
            if isinstance(given, list):
                return [main(one, calls) for one in given]
            print(given["response"], file=open(calls, "a"))
            time.sleep(0.05)
            return 1
    """
    kwargs = {"calls": str(tmp_path / "calls")}
    pool = start_pool(source, reward_type=reward_type, timeout=1.0, reward_function_kwargs=kwargs)
    assert overall(pool, range(25)) == [[1] * 25]
    assert (tmp_path / "calls").read_text().split() == [str(index) for index in range(25)]


def test_a_batch_is_whole_groups_in_order_and_survivors_are_compared_together(start_pool):
    source = """
        def main(inputs):
            values = [float(one["response"]) for one in inputs]
            return [{"overall": value / max(values), "size": len(values)} for value in values]
    """
    pool = start_pool(source)
    assert submit(pool, [1], [4]).result() == [[{"overall": 0.25, "size": 2}], [{"overall": 1, "size": 2}]]
    assert overall(pool, [1, "crash", 4]) == [[0.25, None, 1]]


def test_a_function_that_needs_whole_groups_loses_only_that_group(start_pool):
    source = """
        def main(inputs):
            values = [float(one["response"]) for one in inputs]
            return values[: len(values) // 2 * 2]
    """
    assert overall(start_pool(source), [1, "crash"], [2, 3]) == [[None, None], [2, 3]]


def test_calls_run_side_by_side_and_keep_their_results(start_pool, tmp_path):
    source = """
        import os, pathlib, time
        def main(inputs):
            folder = pathlib.Path(__file__).parent
            (folder / f"{os.getpid()}.pid").touch()
            while len(list(folder.glob("*.pid"))) < 2:
                time.sleep(0.01)
            return [int(one["response"]) for one in inputs]
    """
    pool = start_pool(source, num_cpus=2)
    futures = [submit(pool, [index]) for index in range(20)]
    assert [future.result() for future in futures] == [[[{"overall": index}]] for index in range(20)]


def test_async_responses_run_concurrently_on_one_loop(start_pool):
    source = """
        import asyncio
        REWARD_TYPE = "sequential"
        everyone = asyncio.Barrier(4)
        async def main(one):
            await everyone.wait()
            return int(one["response"])
    """
    pool = start_pool(source)
    for _ in range(2):
        assert overall(pool, [1, 2], [3, 4]) == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        ("[1, 1]", "began with train.jsonl line 1, reward.py:main returned 2 scores for 3 responses"),
        ("[1] * 4", "4 scores for 3"),
        ("{'overall': [1, 1, 1]}", "Return a list"),
        ("None", "Return a list"),
        ("[1, 1, {'score': 1}]", r"For train.jsonl line 2, .*\['score'\]. Add `overall`"),
        ("[1, 1, '0.5']", "must be a single number"),
        ("[1, 1, (1, 2)]", "must be a single number"),
    ],
)
def test_a_broken_contract_is_an_error(start_pool, result, expected):
    with pytest.raises(UserError, match=expected):
        overall(start_pool(f"def main(inputs): return {result}", max_failure_share=1.0), [1, 2], [3])


def test_numbers_of_any_kind_and_keys_that_differ(start_pool, said):
    source = """
        import decimal, numpy as np
        def main(inputs):
            yield True
            yield np.float32(0.5)
            yield {"overall": np.array([2]), "a": np.bool_(True), 3: decimal.Decimal("0.25")}
            yield {"overall": 1, "note": "text", "box": np.zeros(4), "iou": float("nan")}
    """
    expected = [{"overall": 1}, {"overall": 0.5}, {"overall": 2, "a": 1, "3": 0.25}, {"overall": 1}]
    assert submit(start_pool(source), range(4)).result() == [expected]
    assert [message.split("`")[1] for message in said] == ["note", "box", "iou"]


def test_too_many_failures_stop_the_run_with_the_row_and_the_traceback(start_pool):
    pool = obeying(start_pool, "sequential")
    assert overall(pool, [1] * 15, ["raise"] * 5)[1] == [None] * 5  # exactly the share
    with pytest.raises(UserError, match=r"(?s)6 of the last 22.*max_failure_share.*line 2.*reward.py.*odd response"):
        overall(pool, [1], ["raise"])


def test_the_share_is_of_recent_responses(start_pool):
    pool = obeying(start_pool, "batch")
    for _ in range(50):
        overall(pool, [1] * 50, ["nan"] * 14)
    with pytest.raises(UserError, match="of the last 512"):
        overall(pool, ["nan"] * 64)


def test_a_score_that_never_varies_is_pointed_out_once(start_pool, said):
    pool = start_pool("def main(inputs): return [{'overall': int(one['response']), 'format': 0} for one in inputs]")
    for _ in range(5):
        overall(pool, [0, 1] * 32)
    [warning] = said
    assert "never varies" in warning and "`format` was 0" in warning and "<think>" in warning


@pytest.mark.parametrize(
    ("source", "kwargs", "expected"),
    [
        ("import verl", {}, "easyr1.rewards.inputs"),
        ("import os; os._exit(4)", {}, "failed to import.*exit code 4"),
        ("def compute_score(x): ...", {}, "reward.py:compute_score"),
        ("def main(x, weight=1): ...", {"wieght": 2}, r"reward_function_kwargs: main\(x, weight\).*'wieght'"),
        ("def main(x, url): ...", {}, "missing a required argument: 'url'"),
        ("REWARD_TYPE = 'single'\nmain = len", {}, "batch or sequential"),
    ],
)
def test_errors_known_at_the_start(start_pool, source, kwargs, expected):
    pool = start_pool(source, reward_function_kwargs=kwargs)
    with pytest.raises(UserError, match=expected):
        pool.wait_ready()
    with pytest.raises(UserError, match=expected):
        overall(pool, [1])


def test_the_config_overrides_the_scripts_type_and_edits_to_an_input_stay_in_it(start_pool):
    source = "REWARD_TYPE = 'batch'\ndef main(one, scale): return one['row'].pop('x') * scale"
    pool = start_pool(source, reward_type="sequential", reward_function_kwargs={"scale": 2})
    assert overall(pool, "ab", row={"x": 3}) == [[6, 6]]


def test_a_script_has_a_plain_process_of_its_own(start_pool, tmp_path, monkeypatch, capfd):
    (tmp_path / "random.py").write_text("raise RuntimeError('hides the standard library')")
    (tmp_path / "judging.py").write_text("def run_tests(): return 1")
    (tmp_path / "tqdm.py").write_text("BONUS = 2")
    monkeypatch.chdir(tmp_path)
    source = """
        import math, multiprocessing, os, random, signal, sys
        from judging import run_tests

        def root(x):
            return math.sqrt(x)

        def main(inputs):
            import tqdm
            print('{"outcomes": []}')
            os.write(1, b"raw bytes\\n")
            signal.signal(signal.SIGALRM, signal.SIG_DFL)  # refused outside the main thread
            assert sys.stdin.read() == "" and "torch" not in sys.modules and "pytest" not in sys.modules
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                return [pool.apply(root, [16]) + run_tests() + tqdm.BONUS]
    """
    assert overall(start_pool(source, file="math.py"), [1]) == [[7]]
    printed = capfd.readouterr()
    assert (printed.out, printed.err) == ("", '{"outcomes": []}\nraw bytes\n')


@pytest.mark.parametrize("reward_type", ["sequential", "batch"])
def test_random_rewards_repeat_in_a_new_process(start_pool, reward_type):
    source = """
        import random, numpy as np
        def main(given):
            if isinstance(given, list):
                return [main(one) for one in given]
            return random.random() + np.random.rand() + hash("text") % 7
    """
    unbroken, resumed = (start_pool(source, reward_type=reward_type) for _ in range(2))
    first, second = (overall(unbroken, "aa", step=step) for step in (1, 2))
    assert overall(resumed, "aa", step=2) == second
    assert len({*first[0], *second[0]}) == 4


def test_an_edit_during_the_run_does_not_reach_a_restarted_process(start_pool, tmp_path):
    pool = obeying(start_pool, "sequential")
    (tmp_path / "reward.py").write_text("main = lambda one: -1")
    assert overall(pool, ["die"]) == [[None]]
    assert overall(pool, [5]) == [[5]]


def test_a_scripts_files_are_flushed_at_the_end(start_pool, tmp_path, monkeypatch):
    monkeypatch.setattr("easyr1.supervisor.process.EXIT_SECONDS", 60)
    source = """
        import json
        log = open(__file__ + ".log", "w")
        def main(inputs):
            json.dump(inputs, log)
            return [1]
    """
    pool = start_pool(source)
    overall(pool, ["a"])
    pool.close()
    assert json.loads((tmp_path / "reward.py.log").read_text()) == [{"response": "a"}]


def test_torch_results(start_pool):
    source = """
        import torch
        def main(inputs):
            scores = torch.tensor([0.5, float("nan")], requires_grad=True)
            return scores if len(inputs) == 2 else [{"overall": scores[0].bfloat16(), "right": scores[:1] > 0}]
    """
    pool = start_pool(source)
    assert overall(pool, "ab") == [[0.5, None]]
    assert submit(pool, "a").result() == [[{"overall": 0.5, "right": 1}]]
