"""The protocol, against a scripted server on loopback."""

import base64
import json
import socket
import threading
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import pytest

from fastmm.speech import HttpScorer, ScorerError, scorer
from fastmm.speech.server import make_server

SOUND = np.array([0.5, -0.25, 0.125], np.float32)
GOOD = (200, '{"score": 2}')


@pytest.fixture
def scripted(monkeypatch):
    seen, over = SimpleNamespace(replies=[], requests=[], waits=[]), threading.Event()
    monkeypatch.setattr("urllib3.util.retry.time", SimpleNamespace(sleep=seen.waits.append))

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            seen.path, seen.headers = self.path, self.headers
            seen.requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            reply = seen.replies.pop(0)
            if reply == "hang":
                over.wait(60)
            elif reply != "hang up":
                status, body = GOOD if reply == "cut short" else reply
                self.send_response(status)
                self.send_header("Content-Length", str(len(body) + 9 * (reply == "cut short")))
                self.send_header("Location", "/elsewhere")
                self.end_headers()
                self.wfile.write(body.encode("latin-1"))

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

        def score(*replies, **columns):
            seen.replies[:] = replies
            reward = HttpScorer(f"http://127.0.0.1:{server.server_port}/score", timeout=2 if "hang" in replies else 60)
            return reward(prompts=["Hi"], waveforms=[SOUND], sample_rate=24_000, **columns)

        seen.score, seen.port = score, server.server_port
        yield seen
        over.set()
        server.shutdown()


def test_a_request_is_as_the_protocol_says(scripted):
    columns = {
        "id": [np.int64(7)],
        "speaker": ["ada"],
        "nested": [{"a": 1}],
        "void": [float("nan")],
        "trainer_state": 1,
    }
    assert scripted.score(GOOD, completions=["(1 s of speech)"], **columns) == [2.0]
    assert scripted.requests == [
        {
            "protocol_version": "1",
            "waveform_f32_base64": base64.b64encode(bytes.fromhex("0000003f 000080be 0000003e")).decode(),
            "num_samples": 3,
            "sample_rate": 24_000,
            "prompt": "Hi",
            "metadata": {"id": 7, "speaker": "ada"},
        }
    ]


@pytest.mark.parametrize(
    "failure", [(408, ""), (429, ""), (500, '{"error": "x"}'), (503, ""), "hang", "hang up", "cut short"], ids=str
)
def test_a_passing_failure_is_tried_again_with_doubling_waits_and_then_raised(scripted, failure):
    assert scripted.score(failure, GOOD) == [2.0] and scripted.waits == [0.5]
    with pytest.raises(ScorerError, match=r"failed 3 time\(s\)"):
        scripted.score(failure, failure, failure, GOOD)
    assert scripted.waits == [0.5, 0.5, 1.0] and len(scripted.requests) == 5


@pytest.mark.parametrize(
    "reply",
    [
        *(
            (200, f'{{"score": {score}}}')
            for score in ("NaN", "Infinity", "1e999", "9" * 400, "true", "false", "null", '"1"', "[1]")
        ),
        *((200, body) for body in ("", "<html>", "[0.5]", "0.5", "{}", "\xff\xfe\xfd", '{"score": 1, "error": "no"}')),
        *((status, GOOD[1]) for status in (201, 302, 400, 404)),
    ],
    ids=lambda reply: f"{reply[0]} {reply[1][:30]!r}",
)
def test_any_other_reply_is_fatal_at_once(scripted, reply):
    with pytest.raises(ScorerError, match="The scorer at"):
        scripted.score(reply, GOOD)
    assert len(scripted.requests) == 1


def test_a_refused_connection_is_tried_again(scripted):
    with socket.socket() as held:  # bound and not listening, so that the port is ours and refuses
        held.bind(("127.0.0.1", 0))
        with pytest.raises(ScorerError, match="refused"):
            HttpScorer(f"http://127.0.0.1:{held.getsockname()[1]}", retries=3)(["Hi"], [SOUND], 24_000)
    assert scripted.waits == [0.5, 1.0, 2.0]


@pytest.mark.parametrize("bypassed", [False, True])
def test_the_environments_proxy_is_used(scripted, monkeypatch, bypassed):
    """The scripted server is the proxy too. A proxy is sent the whole URL."""
    monkeypatch.setenv("http_proxy", f"http://ada:a%20b@127.0.0.1:{scripted.port}")
    monkeypatch.setenv("no_proxy", "127.0.0.1" if bypassed else "")
    assert scripted.score(GOOD) == [2.0]
    assert scripted.path == ("/score" if bypassed else f"http://127.0.0.1:{scripted.port}/score")
    assert scripted.headers["Proxy-Authorization"] == (None if bypassed else "Basic YWRhOmEgYg==")


def test_an_error_does_not_show_the_query(scripted):
    scripted.replies[:] = ["hang up"]
    with pytest.raises(ScorerError, match=r"/score failed 1 time") as caught:
        HttpScorer(f"http://127.0.0.1:{scripted.port}/score?key=hidden", retries=0)(["Hi"], [SOUND], 24_000)
    assert "hidden" not in f"{caught.value} {caught.value.__cause__}"


def test_the_server_keeps_each_rows_score_and_refuses_a_bad_request():
    def reward(waveforms, weight, **_):
        return [float(waveforms[0].sum()) * weight[0]]

    with make_server(reward) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        assert HttpScorer(url)(["Hi"] * 9, [SOUND] * 9, 24_000, weight=list(range(9))) == [0.375 * n for n in range(9)]
        good = json.loads(scorer._request(SOUND, 24_000, "Hi", {}))
        for change in (
            {"protocol_version": "2"},
            {"num_samples": 4},
            {"waveform_f32_base64": "!"},
            {"sample_rate": "x"},
        ):
            with pytest.raises(urllib.error.HTTPError, match="400"):
                urllib.request.urlopen(url, json.dumps(good | change).encode())
        server.shutdown()
