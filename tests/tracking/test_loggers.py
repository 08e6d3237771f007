import json
import os
import signal
import sys

import pytest

from easyr1.tracking.loggers.file import FileLogger
from tests.tracking.builders import group, lines, medium, tracker

pytestmark = pytest.mark.usefixtures("no_accounts")

OUTPUT = "<img src=x> **bold**"


def failures(caplog):
    return [message for message in caplog.messages if "logger failed" in message or "could not start" in message]


def interrupted_run(folder, name, **keys):
    """Steps 1 to 3, an error, then steps 3 and 4 from the checkpoint of step 2. The second try logs other values."""
    keys |= {"logger": [name], "val_generations_to_log": 1, "project_name": "my project"}
    with pytest.raises(RuntimeError, match="preempted"), tracker(folder, **keys) as run:
        for step in (1, 2):
            run.log(step, {"reward/overall": step, "val/pass@2": 0.5, "actor/grad_norm": float("nan")})
        run.log_validation(2, "digits", [group([1.0], text=OUTPUT, media=[medium(), medium(3)])])
        state = run.state_dict()
        run.log(3, {"reward/overall": 3.0})
        raise RuntimeError("preempted")
    with tracker(folder, 2, state, **keys) as run:
        for step in (3, 4):
            run.log(step, {"reward/overall": 10.0 * step})
    return state["loggers"][name]


def test_tensorboard_replaces_the_steps_after_the_checkpoint(tmp_path, caplog):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
    from tensorboard.plugin_util import markdown_to_safe_html
    from tensorboard.util.tensor_util import make_ndarray

    interrupted_run(tmp_path, "tensorboard")
    assert not failures(caplog)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    rewards = [(event.step, make_ndarray(event.tensor_proto)) for event in events.Tensors("reward/overall")]
    assert rewards == [(1, 1), (2, 2), (3, 30), (4, 40)]
    (sample,) = events.Tensors("val/generations/digits")
    assert "&lt;img src=x&gt; **bold**" in markdown_to_safe_html(sample.tensor_proto.string_val[0])


def test_mlflow_continues_the_same_run(tmp_path, caplog, capfd):
    import mlflow

    capfd.readouterr()
    run_id = interrupted_run(tmp_path, "mlflow")["id"]
    assert capfd.readouterr() == ("", "") and not failures(caplog)
    client = mlflow.MlflowClient((tmp_path / "mlruns").as_uri())
    (run,) = client.search_runs([client.get_experiment_by_name("my project").experiment_id])
    assert (run.info.run_id, run.info.status, run.data.params["worker.rollout.n"]) == (run_id, "FINISHED", "1")
    rewards = [(metric.step, metric.value) for metric in client.get_metric_history(run_id, "reward/overall")]
    assert rewards == [(1, 1), (2, 2), (3, 3), (4, 40)]
    assert run.data.metrics["val/pass_at_2"] == 0.5
    assert OUTPUT in next((tmp_path / "mlruns").rglob("step_2.txt")).read_text()


def test_mlflow_starts_anew_when_its_store_is_gone_and_takes_any_name(tmp_path):
    import mlflow

    with tracker(tmp_path, 2, {"loggers": {"mlflow": {"id": "0" * 32}}}, logger=["mlflow"]) as run:
        run.log(3, {"reward/../iou>0.5": 1.0})
        run_id = run.state_dict()["loggers"]["mlflow"]["id"]
    assert mlflow.MlflowClient((tmp_path / "mlruns").as_uri()).get_run(run_id).data.metrics["reward/_/iou_0.5"] == 1


def test_swanlab_without_a_key_goes_offline_and_keeps_its_id(tmp_path, caplog, capfd):
    from swanlab.proto.swanlab.record.v1.record_pb2 import Record
    from swanlab.sdk.internal.core_python.store import DataStoreReader

    run_id = interrupted_run(tmp_path, "swanlab")["id"]
    assert capfd.readouterr() == ("", "") and not failures(caplog) and "logs offline" in caplog.text
    records = []
    for path in sorted(tmp_path.glob("swanlog/*/*.swanlab")):
        reader = DataStoreReader()
        reader.open(path)
        records += map(Record.FromString, reader)
    assert [record.start.id for record in records if record.HasField("start")] == [run_id, run_id]
    rewards = {r.scalar.step: r.scalar.value.number for r in records if r.scalar.key == "reward/overall"}
    assert rewards == {1: 1, 2: 2, 3: 30, 4: 40}
    assert any(OUTPUT in path.read_text() for path in tmp_path.glob("swanlog/*/media/text/*"))


def test_swanlab_leaves_ctrl_c_to_the_trainer(tmp_path):
    os.environ["SWANLAB_MODE"] = "offline"
    handler = signal.getsignal(signal.SIGINT)
    with tracker(tmp_path, logger=["swanlab"]) as run:
        assert run.state_dict()["loggers"]["swanlab"]["id"] and signal.getsignal(signal.SIGINT) is handler


@pytest.fixture
def wandb_server():
    import wandb

    from tests.tracking.wandb_server import serve

    with serve() as server:
        os.environ.update(WANDB_MODE="online", WANDB_BASE_URL=f"http://127.0.0.1:{server.server_port}")
        yield server
        wandb.teardown()


def test_wandb_does_not_get_a_credential_from_the_command_line(tmp_path, monkeypatch):
    import wandb

    recorded, init = [], wandb.init
    monkeypatch.setattr(wandb, "init", lambda **given: recorded.extend(given["settings"]._args) or init(**given))
    monkeypatch.setattr("sys.argv", ["easyr1", "data.seed=2", "worker.agent.kwargs.password=SWORDFISH"])
    with tracker(tmp_path, logger=["wandb"]):
        pass
    wandb.teardown()
    assert recorded == ["data.seed=2", "worker.agent.kwargs.password=(hidden)"]


def test_wandb_without_a_key_goes_offline_and_logs_a_table_with_images(tmp_path, wandb_server, caplog, capfd):
    run_id = interrupted_run(tmp_path, "wandb", log_images=True)["id"]
    assert capfd.readouterr() == ("", "") and not failures(caplog) and caplog.text.count("logs offline") == 1
    assert wandb_server.requests == 0
    parts = list(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert {part.name for part in parts} == {f"run-{run_id}.wandb"}
    assert all(b"reward/overall" in part.read_bytes() for part in parts)
    table = json.loads(next(tmp_path.glob("wandb/offline-run-*/files/media/table/**/*.json")).read_text())
    (row,) = [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
    assert (row["output"], row["ground_truth"], row["score"], len(row["images"])) == (OUTPUT, "4", 1, 4)


def test_wandb_continues_the_same_run_on_its_server(tmp_path, wandb_server, caplog):
    os.environ["WANDB_API_KEY"] = "0" * 40
    with tracker(tmp_path, logger=["wandb"]) as run:
        for step in (1, 2, 3):
            run.log(step, {"reward/overall": step})
        state = run.state_dict()
    with tracker(tmp_path, 2, state, logger=["wandb"]) as run:
        for step in (3, 4):
            run.log(step, {"reward/overall": 10 * step})
    (history,) = wandb_server.histories.values()
    assert [(row["step"], row["reward/overall"]) for row in history] == [(1, 1), (2, 2), (3, 3), (4, 40)]
    assert "already has the steps up to 3" in caplog.text


def test_wandb_goes_offline_when_its_server_refuses(tmp_path, wandb_server, caplog):
    os.environ["WANDB_API_KEY"] = "0" * 40
    wandb_server.refuses = True
    with tracker(tmp_path, logger=["wandb"]) as run:
        run.log(1, {"reward/overall": 1})
    assert "logs offline" in caplog.text
    assert b"reward/overall" in next(tmp_path.glob("wandb/offline-run-*/*.wandb")).read_bytes()


def test_a_missing_library_is_one_warning_and_its_state_is_kept(tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    monkeypatch.delitem(sys.modules, "easyr1.tracking.loggers.mlflow", raising=False)
    with tracker(tmp_path, 1, {"loggers": {"mlflow": {"id": "abc"}}}, logger=["mlflow"]) as run:
        run.log(2, {"reward/overall": 1})
        assert run.state_dict()["loggers"]["mlflow"] == {"id": "abc"}
    (warning,) = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert 'pip install "easyr1[mlflow]"' in warning


@pytest.mark.parametrize("method", ["__init__", "log", "log_samples", "progress", "close"])
def test_a_failing_logger_stops_neither_the_run_nor_the_others(tmp_path, monkeypatch, caplog, capsys, method):
    calls = []

    def fail(*arguments):
        calls.append(arguments)
        raise ConnectionError("no route")

    monkeypatch.setattr(FileLogger, method, fail)
    with tracker(tmp_path, logger=["file", "console"], val_generations_to_log=1) as run:
        for step in range(1, 7):
            run.progress("generating")
            run.log_validation(step, "val", [group([1])])
            run.log(step, {"reward/overall": 1})
    assert len(lines(tmp_path / "experiment_log.jsonl")) == len(capsys.readouterr().out.splitlines()) == 6
    assert caplog.text.count("no route") == 1
    assert method != "log" or (len(calls) == 3 and "now off" in caplog.text)
