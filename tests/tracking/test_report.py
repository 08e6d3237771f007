import dataclasses
import json
import shutil
import subprocess
import sys

import pytest

from easyr1.cli.report import main
from easyr1.messages import UserError
from tests.tracking.builders import group, medium, tracker

HOSTILE = "</script><script>window.hit = 1</script><img src=x onerror='window.hit = 1'><!--<script> $data ${x} &amp; 数"
OFF_THE_NETWORK = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "Chromium is not on PATH. `make test-browser` installs it."
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFF_THE_NETWORK)


@pytest.fixture
def show(browser):
    """Opens a report. It must raise no error, draw no NaN and ask for no other file."""
    page, faults = browser.new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: faults.append(message.text))
    page.on("request", lambda request: request.url.endswith("/report.html") or faults.append(request.url))

    def opened(path):
        page.goto(path.as_uri())
        return page

    yield opened
    page.close()
    assert faults == []


def train(folder, steps=3, **keys):
    with tracker(folder, **keys) as run:
        run.log(0, {"val/reward_score": 0.125})
        run.log_validation(0, "digits", [group([1], text="validated")])
        for step in range(1, steps + 1):
            metrics = {"reward/overall": step / 10, "response_length/mean": 12, "actor/entropy": 1 / step}
            metrics |= {"actor/kl_loss": 0, "rollout/logprob_gap_mean": step * 1e-7, "actor/lr": -1e-6}
            metrics |= {"actor/grad_norm": float("inf"), "timing_s/step": 10, "timing_s/gen": 2 * step}
            run.log(step, metrics, [group([0, 1], text=f"said at {step}", media=[medium(), medium(frames=9)])])
    return folder


def chart(page, title):
    return page.locator(".chart", has=page.get_by_role("img", name=title, exact=True))


def test_a_run_leaves_a_report_with_curves_and_times(tmp_path, show):
    page = show(train(tmp_path) / "report.html")
    titles = page.locator(".chart figcaption").all_inner_texts()
    assert [title.split()[0] for title in titles] == ["Reward", "Response", "Entropy", "KL", "Log-prob"]
    reward = chart(page, "Reward")
    drawn = [point.split(",") for point in reward.locator("polyline").first.get_attribute("points").split()]
    assert len(drawn) == 3 and float(drawn[0][1]) > float(drawn[1][1]) > float(drawn[2][1])
    assert reward.locator(".legend b").all_inner_texts() == ["0.3", "0.125"]
    reward.locator("circle").nth(1).hover(force=True)
    assert reward.locator(".legend b").first.inner_text() == "0.2"
    assert page.locator("#time .bar").all_inner_texts() == ["4 s", "10 s"]
    page.get_by_label("Add a curve").select_option("actor/lr")
    assert chart(page, "actor/lr").locator(".legend b").inner_text() == "-1e-6"


def test_groups_can_be_browsed_by_step_and_split(tmp_path, show):
    page = show(train(tmp_path) / "report.html")
    assert page.locator(".response pre").all_inner_texts() == ["said at 3"] * 2
    assert page.locator(".advantage b").all_inner_texts() == ["+0.5", "-0.5"]
    assert page.locator(".group img").evaluate_all("images => images.map(image => image.naturalWidth)") == [64] * 7
    page.get_by_role("slider", name="Step").press("ArrowLeft")
    assert page.locator(".response pre").first.inner_text() == "said at 2"
    page.get_by_label("From", exact=True).select_option("val/digits")
    assert page.locator(".response pre").all_inner_texts() == ["validated"]


def test_hostile_text_stays_text_everywhere(tmp_path, show):
    folder = tmp_path / "<img src=x onerror=alert(1)>"
    scores = {"overall": 1.0, HOSTILE: 2.0, "__proto__": 3.0}
    with tracker(folder, experiment_name=HOSTILE) as run:
        run.log_validation(1, HOSTILE, [group([scores], text="\ud800" + "x" * 3000)])
        metrics = {f"reward/{HOSTILE}": 1.0, f"timing_s/{HOSTILE}": 1.0, "timing_s/step": 2.0, "__proto__": 1.0}
        run.log(1, metrics, [group([scores], text=HOSTILE, name=HOSTILE, answer=HOSTILE)])
    page = show(folder / "report.html")
    assert page.locator(".group pre").all_text_contents() == [f"Question {HOSTILE}", HOSTILE, HOSTILE]
    assert all(HOSTILE in page.locator(part).text_content() for part in ("#curves", "#time", "#settings", ".facts"))
    assert (page.locator("img").count(), page.locator("script").count(), page.evaluate("window.hit")) == (0, 2, None)
    page.get_by_label("From", exact=True).select_option(index=1)
    page.set_viewport_size({"width": 400, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 400


def test_several_runs_overlay(tmp_path, show, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    train(tmp_path / "a/demo", max_steps=3)
    train(tmp_path / "b/demo", steps=70, max_steps=70)
    assert main(["a/demo", "b/demo/"]) == 0 and capsys.readouterr().out == "report.html\n"
    page = show(tmp_path / "report.html")
    labels = chart(page, "Entropy").locator(".label").all_inner_texts()
    assert labels == ["a/demo · actor/entropy", "b/demo · actor/entropy"]
    differences = page.locator("#settings tbody").first.locator("td").all_inner_texts()
    assert differences == ["trainer.max_steps", "3", "70"]


def test_an_easyr1_log_is_plotted(tmp_path, show):
    records = [
        {"step": 0, "val": {"reward_score": 0.25}},
        {"step": 1, "reward": {"overall": 0.4}, "actor": {"entropy_loss": 0.7, "grad_norm": float("nan")}},
        {"step": 1, "val": {"reward_score": 0.5}, "note": "text"},
    ]
    (tmp_path / "experiment_log.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records) + '{"ste')
    main([str(tmp_path / "experiment_log.jsonl")])
    page = show(tmp_path / "report.html")
    assert page.locator(".legend b").all_inner_texts() == ["0.4", "0.5", "0.7"]
    assert "0.25 → 0.5" in page.locator("#summary").inner_text()
    assert "No samples" in page.locator("#groups").inner_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "nowhere does not exist"),
        (["runs"], "Did you mean runs/project/demo"),
        (["runs/project/demo/experiment_config.json"], "has no logged steps"),
        (["runs/project/demo", "-o", "runs/project/demo/experiment_log.jsonl"], r"must end in \.html"),
        (["runs/project/demo", "-o", "runs/project/demo/experiment_log.jsonl/x.html"], "Could not make"),
    ],
)
def test_mistakes_are_named(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    train(tmp_path / "runs/project/demo", steps=1)
    with pytest.raises(UserError, match=message):
        main(arguments)


def test_tracking_does_not_import_torch():
    modules = "easyr1.cli.report, easyr1.tracking.tracker, easyr1.tracking.metrics, easyr1.tracking.loggers.tensorboard"
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; assert 'torch' not in sys.modules"], check=True)


def test_an_episode_shows_turn_by_turn(tmp_path, show):
    played = group([1], media=[medium()])
    [first] = played.episodes[0].turns
    later = dataclasses.replace(first.prompt, media=(*first.prompt.media, dataclasses.replace(medium(), digest="new")))
    played.episodes[0].turns = [
        dataclasses.replace(first, observation="You see a lake.", text="jump", valid=False),
        dataclasses.replace(first, prompt=later, observation=f"{HOSTILE}<image>", text="left"),
    ]
    played.episodes[0].agent_scores = {"overall": 1.0}
    with tracker(tmp_path) as run:
        run.log(1, {"reward/overall": 1.0}, [played])
    page = show(tmp_path / "report.html")
    assert page.locator(".turn h4").all_text_contents() == ["Turn 1 invalid", "Turn 2"]
    assert page.locator(".turn pre").all_text_contents() == ["You see a lake.", "jump", f"{HOSTILE}<image>", "left"]
    assert page.locator(".turn").last.locator("img").count() == 1
