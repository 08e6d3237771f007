import io
import sys
from types import SimpleNamespace

from easyr1.tracking.loggers import console
from tests.tracking.builders import tracker


def test_one_line_per_step_and_validation(tmp_path, capsys, monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(console, "time", clock)
    validation = {"val/reward_score": 0.5, "val/reward_score_stderr": 0.02, "val/pass@1": 0.5, "val/pass@4": 0.75}
    with tracker(tmp_path, logger=["console"]) as run:
        clock.now = 500
        run.log(0, validation | {"val/hard/reward_score": 0.25})
        run.progress("generating")
        clock.now = 510
        run.log(1, {"reward/overall": 0.25, "response_length/mean": 12, "timing_s/step": 10.0})
    output = capsys.readouterr()
    assert output.err == ""
    assert output.out.splitlines() == [
        "validation at step 0  reward 0.500 +/- 0.020  pass@4 0.750  hard 0.250",
        "step  1/10  reward 0.250  length 12.0  10.0 s  01:30 left",
    ]


def test_a_terminal_gets_a_bar_that_continues_from_the_checkpoint(tmp_path, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", Terminal())
    with tracker(tmp_path, resumed_step=4, logger=["console"]) as run:
        assert "step 4/10" in sys.stderr.getvalue()
        run.log(5, {"reward/overall": 0.25})
        run.progress("generating 3/8")
        bar = sys.stderr.getvalue().split("\r")[-1]
    assert all(part in bar for part in ("step 5/10", "reward 0.250", "left", "generating 3/8"))
