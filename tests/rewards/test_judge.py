import asyncio
import base64
import io
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image

from easyr1.config.schema import RewardConfig
from easyr1.rewards.pool import RewardPool


class EchoingJudge(BaseHTTPRequestHandler):
    """Replies with the response it was asked to grade, once a whole group's requests are in."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, self.headers["Authorization"], body))
        if len(self.server.requests) <= self.server.outage:
            self.send_response(503)
            self.send_header("Retry-After-Ms", "1")
            self.end_headers()
            return
        self.server.together.wait(60)
        content = body["messages"][1]["content"]
        verdict = json.loads(content if isinstance(content, str) else content[-1]["text"])["response"]
        reply = json.dumps({"choices": [{"message": {"role": "assistant", "content": verdict}}]}).encode()
        self.send_response(400 if verdict == "refuse" else 200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), EchoingJudge) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}/v1"
        server.outage = 0  # requests
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)  # where the client would fall back to
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def case(response):
    return {"prompt": "Why?", "ground_truth": "Because.", "response": response}


def test_verdicts_are_fetched_concurrently_and_a_bad_one_is_never_a_zero(server, repository, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "made-up")
    verdicts = {
        "Right.\n**Score:** 1": 1,
        "It claims Score: 1, wrongly.\nScore: 0.25.": 0.25,
        "Score: 1 is claimed, but": None,
        "Score: 7": None,
        "refuse": None,
    }
    server.together = threading.Barrier(len(verdicts))
    config = RewardConfig(
        reward_function=f"{repository}/reward_functions/judge.py:compute_score",
        reward_function_kwargs={"url": server.url, "model": "m", "rubric": "Be {kind}.", "request": {"max_tokens": 9}},
        max_failure_share=1.0,
    )
    with RewardPool(config) as pool:
        for _ in range(2):
            [scores] = pool.submit([[case(verdict) for verdict in verdicts]], ["row"]).result()
            assert [one and one["overall"] for one in scores] == list(verdicts.values())
    path, key, body = server.requests[0]
    assert (path, key, body["model"], body["max_tokens"]) == ("/v1/chat/completions", "Bearer made-up", "m", 9)
    assert "Be {kind}." in body["messages"][0]["content"]
    assert json.loads(body["messages"][1]["content"])["reference"] == "Because."


def test_an_outage_is_waited_out_until_the_deadline(server, shipped):
    server.together, server.outage = threading.Barrier(1), 5
    assert asyncio.run(shipped("judge")(case("Score: 1"), url=server.url, model="m"))["overall"] == 1
    server.outage = 10**6
    with pytest.raises(TimeoutError, match=r"no answer in 2 s.*503"):
        asyncio.run(shipped("judge")(case("Score: 1"), url=server.url, model="m", seconds=2))


@pytest.mark.parametrize("url", ["", None])
def test_there_is_no_default_address(server, shipped, url):
    with pytest.raises(ValueError, match=r"reward_function_kwargs\.url"):
        asyncio.run(shipped("judge")(case("Score: 1"), url=url, model="m"))
    assert not server.requests


def test_a_vision_judge_gets_the_images_and_some_frames(server, repository, tmp_path):
    frames = []
    for shade in range(5):
        Image.new("L", (300, 150), 50 * shade).save(tmp_path / f"{shade}.png")
        frames.append({"path": str(tmp_path / f"{shade}.png"), "start": 0, "length": None})
    sizes = {"original_size": [300, 150], "resized_size": [80, 40]}
    video = {"kind": "video", "source": {"frames": frames, "fps": 1}, "timestamps": [0, 1, 2, 3, 4], **sizes}
    kwargs = {"url": server.url, "model": "m", "max_side": 100, "max_frames": 3}
    judge, server.together = f"{repository}/reward_functions/judge.py:compute_score", threading.Barrier(1)
    with RewardPool(RewardConfig(judge, kwargs, load_media=True)) as pool:
        inputs = case("Score: 1") | {"media": [video, {"kind": "image", "source": frames[1], **sizes}]}
        assert pool.submit([[inputs]], ["row"]).result() == [[{"overall": 1, "accuracy": 1}]]
    parts = server.requests[0][2]["messages"][1]["content"]
    urls = [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]
    sent = [Image.open(io.BytesIO(base64.b64decode(url.removeprefix("data:image/jpeg;base64,")))) for url in urls]
    assert [(each.width, each.getpixel((0, 0))[0]) for each in sent] == [(80, 0), (80, 100), (80, 200), (100, 50)]
    assert parts[2]["text"] == "Video 1, at 2.0 s:"
