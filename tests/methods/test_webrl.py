import asyncio
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
import torch
from PIL import Image

from easyr1.engines.registry import load_prompt_format
from easyr1.messages import UserError
from easyr1.methods.webrl.trajectories import read_trajectories, write_trajectories
from easyr1.plugins import Script
from tests.support import oracle
from tests.support.agents import ENVIRONMENT, agent_settings
from tests.support.prompts import assert_same_gradients, config_for
from tests.support.runs import MIXED_ROWS, ROOT, assert_identical

pytestmark = pytest.mark.slow

WEBRL = ["algorithm.adv_estimator=webrl", "algorithm.webrl={success_threshold: 0.3, replay_low: 0, value_low: 0}"]
PROPOSER = f"algorithm.webrl.proposer={ROOT}/proposers/seeds.py:propose"


def test_phases_carry_everything_forward_and_resume_exactly(project, caplog):
    folder = project("qwen2_5_vl", rows=MIXED_ROWS)
    settings = [*WEBRL, PROPOSER, "trainer.max_steps=3", "worker.actor.global_batch_size=2", "worker.rollout.n=2"]
    whole = folder.train(*settings, name="whole")
    buffer, replayed = whole.series("webrl/buffer_steps"), whole.series("webrl/replayed_steps")
    assert buffer == list(np.cumsum(8 * np.array(whole.series("webrl/success_rate"))))
    assert replayed == [0, *buffer[:2]] and replayed[2] > 0
    assert whole.series("webrl/new_tasks")[:2] == [0, 4]
    for phase in (1, 2, 3):
        oracle.load(whole.folder / f"global_step_{phase}" / "actor" / "huggingface")

    shutil.rmtree(shutil.copytree(whole.folder, folder.folder / "run") / "global_step_3")
    resumed = folder.train(*settings)
    assert_identical(resumed, whole)
    assert "replay buffer" in caplog.text and "Restarting" not in caplog.text
    files = [run.folder / "global_step_3" / "replay" / "trajectories.jsonl" for run in (resumed, whole)]
    assert files[0].read_text() == files[1].read_text()


def test_the_gradients_are_the_papers(project, monkeypatch):
    """The head starts at zero, so V is 1/2 in the critic's one update, and with a rate of 0 in the actor's too."""
    from easyr1.methods.webrl.method import WebRl

    folder, batches, update = project(), [], WebRl.update
    monkeypatch.setattr(WebRl, "update", lambda self, batch: batches.append(batch) or update(self, batch))
    unclipped = ["worker.actor.max_grad_norm=1e9", "worker.critic={max_grad_norm: 1e9, optim: {lr: 0}}"]
    run = folder.train(*agent_settings(folder, ENVIRONMENT), *WEBRL, *unclipped, "trainer.max_steps=1")

    model, processor = oracle.load(folder.model)
    losses, head = [], []
    for episode in (episode for group in batches[0].groups for episode in group.episodes):
        outcome = float(episode.reward >= 0.3)
        for turn in episode.turns:
            advantage = (outcome - 0.5) * (1 if turn is episode.turns[-1] else 0.5)
            log_prob = oracle.response_log_probs(model, processor, turn.prompt, turn.ids, sampled=True).sum()
            losses.append((0.5 * (log_prob - log_prob.detach()) - advantage) ** 2)
            state = model.model(torch.tensor(turn.prompt.ids)[None]).last_hidden_state[:, -1]
            head.append((0.5 - outcome) * state.detach())
    torch.stack(losses).mean().backward()
    assert_same_gradients(
        run.gradients(), {f"optimizer.{n}.exp_avg": 0.1 * p.grad for n, p in model.named_parameters()}
    )
    ours = run.tensors(role="critic")["optimizer.lm_head.weight.exp_avg"]
    torch.testing.assert_close(ours, 0.1 * torch.stack(head).mean(0), atol=1e-6, rtol=1e-4)


def test_the_critics_value_filters_new_tasks(project):
    run = project().train(*WEBRL, PROPOSER, "algorithm.webrl={success_threshold: 9, value_high: 0.1}")
    assert (run.series("webrl/proposed_tasks"), run.series("webrl/new_tasks")) == ([0, 4], [0, 0])


def test_proposed_rows_keep_media_that_lie_beside_their_table(project):
    folder = project("qwen2_5_vl")
    (tables := folder.folder / "tables").mkdir()
    Image.new("RGB", (64, 64), "red").save(tables / "page.png")
    (tables / "rows.jsonl").write_text('{"prompt": "<image>Go", "images": "page.png", "answer": "a"}\n' * 4)
    run = folder.train(*WEBRL, PROPOSER, "data.train_files=tables/rows.jsonl", "algorithm.webrl.success_threshold=9")
    assert run.series("webrl/proposed_tasks") == [0, 4]


def test_a_users_trajectories_start_the_buffer(project, tmp_path):
    folder = project("qwen2_5_vl")
    Image.new("RGB", (64, 64), "red").save(folder.folder / "page.png")
    steps = [{"prompt": "<image>Go", "images": "page.png", "response": "click"}, {"prompt": "On", "response": "stop"}]
    (file := folder.folder / "mine.jsonl").write_text(json.dumps({"steps": steps}) + "\r\n\r\n", encoding="utf-8-sig")
    run = folder.train(*WEBRL, "algorithm.webrl.replay_files=mine.jsonl", "trainer.max_steps=1")
    assert run.series("webrl/replayed_steps") == [2]

    config = config_for(folder.model)
    [given] = read_trajectories(file, config, prompt_format := load_prompt_format(config))
    assert prompt_format.tokenizer.decode(given[0].ids) == "click<|im_end|>"
    write_trajectories(tmp_path / "copy" / "all.jsonl", [given])
    [stored] = read_trajectories(tmp_path / "copy" / "all.jsonl", config, prompt_format)
    assert [turn.prompt.content for turn in stored] == [turn.prompt.content for turn in given]
    assert (stored[0].prompt.media[0].pixels.get() == (255, 0, 0)).all()

    file.write_text('{"steps": []}\n{"steps": [{"prompt": "a"}]}\n{"version": 2}\n[')
    with pytest.raises(UserError, match=r"(?s)line 1: it has no steps.*2: it lacks 'response'.*3: .*Upgrade.*line 4"):
        folder.train(*WEBRL, "algorithm.webrl.replay_files=mine.jsonl", name="invalid")


def proposer(name):
    return Script.read(f"{ROOT}/proposers/{name}.py:propose", "algorithm.webrl.proposer").load()


def test_the_seed_proposer():
    rows = proposer("seeds")([{"task": "a", "seed": 1}, {"task": "b"}], 5, seed=0, below=5)
    assert [row["task"] for row in rows] == list("ababa") and {row["seed"] for row in rows} == set(range(5))


def test_the_model_proposer():
    reply = 'Here:\n```json\n{"prompt": "Buy tea", "site": "x"},\n{"prompt": "Buy milk"}\n{"other": 1}\n[1]\n```'
    requests = []

    class Model(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": reply}}]}).encode())

    with HTTPServer(("127.0.0.1", 0), Model) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        options = {"url": f"http://127.0.0.1:{server.server_port}/v1", "model": "m"}
        rows = asyncio.run(proposer("chat_model")([{"prompt": "Buy milk", "site": "shop"}], 12, 0, **options))
        server.shutdown()
    assert rows == [{"site": "shop", "prompt": "Buy tea"}]
    assert [each["messages"][1]["content"] for each in requests] == ['{"prompt": "Buy milk"}'] * 2


def test_the_model_proposer_waits_out_an_outage_and_fails_only_if_all_its_calls_do():
    statuses = [503] * 7 + [400, 200] + [400] * 2

    class Model(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(statuses.pop(0))
            self.send_header("Content-Type", "application/json")
            self.send_header("Retry-After-Ms", "1")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": '{"prompt": "Buy tea"}'}}]}).encode())

    with HTTPServer(("127.0.0.1", 0), Model) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        arguments = [{"prompt": "Buy milk"}], 12, 0, f"http://127.0.0.1:{server.server_port}/v1", "m"
        with pytest.warns(UserWarning, match="1 of the proposer's 2 calls failed"):
            assert asyncio.run(proposer("chat_model")(*arguments)) == [{"prompt": "Buy tea"}]
        with pytest.raises(Exception, match="400"):
            asyncio.run(proposer("chat_model")(*arguments))
        server.shutdown()
