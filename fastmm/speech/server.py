"""The HTTP server behind `fastmm scorer`, which serves a reward function to `HttpScorer`."""

import base64
import json
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import numpy as np

from fastmm.speech.scorer import PROTOCOL

MAX_REQUEST_BYTES = 256 << 20  # over half an hour at 24 kHz


def make_server(reward: Callable[..., Sequence[float]], host: str = "127.0.0.1", port: int = 0) -> ThreadingHTTPServer:
    """A server for `reward`. It has no authentication, so keep it on a network that you trust."""
    one_at_a_time = threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        timeout = 60

        def do_POST(self) -> None:
            try:
                size = int(self.headers.get("Content-Length", 0))
                if not 0 < size <= MAX_REQUEST_BYTES:
                    raise ValueError(f"Content-Length must be from 1 to {MAX_REQUEST_BYTES}")
                arguments = _reward_arguments(json.loads(self.rfile.read(size)))
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                return self._reply(400, {"error": f"Bad request ({type(error).__name__}: {error})"})
            try:
                with one_at_a_time:
                    (score,) = map(float, reward(**arguments))
                if not math.isfinite(score):
                    raise ValueError(f"the reward is {score}")
            except Exception as error:  # noqa: BLE001 - whatever went wrong, the client must hear of it
                return self._reply(500, {"error": f"{type(error).__name__}: {error}"})
            return self._reply(200, {"score": score})

        def _reply(self, status: int, content: Mapping[str, object]) -> None:
            body = json.dumps(content).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    return ThreadingHTTPServer((host, port), Handler)


def _reward_arguments(request: Mapping[str, Any]) -> dict[str, Any]:
    """Check one request, and turn it into a reward function's arguments for a batch of one."""
    if request["protocol_version"] != PROTOCOL:
        raise ValueError(f"protocol_version must be {PROTOCOL!r}")
    samples = np.frombuffer(base64.b64decode(request["waveform_f32_base64"], validate=True), "<f4").copy()
    if len(samples) != request["num_samples"] or not len(samples) or not np.isfinite(samples).all():
        raise ValueError(f"the waveform must have num_samples finite samples, and has {len(samples)}")
    if not 1000 <= request["sample_rate"] <= 384_000:
        raise ValueError("sample_rate must be from 1,000 to 384,000")
    columns = {name: [value] for name, value in request.get("metadata", {}).items()}
    return {
        **columns,
        "prompts": [str(request["prompt"])],
        "waveforms": [samples],
        "sample_rate": int(request["sample_rate"]),
    }
