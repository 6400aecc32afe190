"""A reward from a scoring server, over verl-omni's protocol. It never makes a score up: that would be trained on."""

import base64
import json
import math
import time
import urllib.error
import urllib.request
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from typing import Any
from urllib.parse import urlsplit

import numpy as np

PROTOCOL = "1"
FIRST_WAIT = 0.5  # seconds, and doubling
MAX_REPLY_BYTES = 1 << 20


class ScorerError(RuntimeError):
    """The server gave no score."""


class _Passing(Exception):
    """A failure that another try may not meet."""


class _NoRedirect(urllib.request.HTTPRedirectHandler):
    """urllib would follow with a GET, and without the sound."""

    def redirect_request(self, *args: Any) -> None:
        return None


class HttpScorer:
    """A reward function. Each waveform is one request, with the row's scalar columns as its metadata."""

    def __init__(self, url: str, timeout: float = 120, retries: int = 2, *, workers: int = 4) -> None:
        if urlsplit(url).scheme not in ("http", "https"):
            raise ValueError(f"url={url!r} must begin with http:// or https://.")
        if not timeout > 0 or retries < 0 or workers < 1:
            raise ValueError(f"{timeout=} and {workers=} must be above 0, and {retries=} at least 0.")
        self.__name__ = "http_scorer"
        self._url, self._timeout, self._retries, self._workers = url, timeout, retries, workers

    def __call__(
        self, prompts: Sequence[str], waveforms: Sequence[np.ndarray], sample_rate: int, **others: Any
    ) -> list[float]:
        columns = {
            name: values
            for name, values in others.items()
            if name != "completions" and isinstance(values, list) and len(values) == len(prompts)
        }

        def score(row: int) -> float:
            metadata = {name: values[row] for name, values in columns.items()}
            return self._score(_request(waveforms[row], sample_rate, prompts[row], metadata))

        pool = ThreadPoolExecutor(self._workers)
        try:
            return list(pool.map(score, range(len(prompts))))
        finally:
            pool.shutdown(cancel_futures=True)

    def _score(self, body: bytes) -> float:
        for attempt in range(1 + self._retries):
            if attempt:
                time.sleep(FIRST_WAIT * 2 ** (attempt - 1))
            try:
                return self._read(self._post(body))
            except _Passing as error:
                last = error
        raise self._error(
            f"failed {1 + self._retries} time(s), last with {last}", "Check it, or raise timeout or retries."
        )

    def _post(self, body: bytes) -> bytes:
        request = urllib.request.Request(self._url, body, {"Content-Type": "application/json"})
        try:
            try:
                reply = urllib.request.build_opener(_NoRedirect).open(request, timeout=self._timeout)
            except urllib.error.HTTPError as error:
                reply = error
            with reply:
                status, text = reply.status, reply.read(MAX_REPLY_BYTES)
                if reply.length and len(text) < MAX_REPLY_BYTES:
                    raise ConnectionError("the reply was cut short")
        except (OSError, HTTPException) as error:
            raise _Passing(f"{type(error).__name__}: {error}") from error
        if status in (408, 429) or status >= 500:
            raise _Passing(f"status {status}: {text[:200]!r}")
        if status != 200:
            raise self._error(
                f"answered with status {status}: {text[:200]!r}", "Check the address and the server's log."
            )
        return text

    def _read(self, text: bytes) -> float:
        try:
            reply = json.loads(text, parse_int=float)
        except ValueError:
            reply = None
        if isinstance(reply, dict) and "error" in reply:
            raise self._error(f"reported an error: {reply['error']!r:.300}", "Check the server's log.")
        score = reply.get("score") if isinstance(reply, dict) else None
        if not isinstance(score, float) or not math.isfinite(score):
            raise self._error(f"answered {text[:200]!r}", 'It must answer with a finite number: {"score": 0.5}.')
        return score

    def _error(self, what: str, remedy: str) -> ScorerError:
        address = urlsplit(self._url)  # without its password or query, which may hold a key
        return ScorerError(f"The scorer at {address.netloc.rpartition('@')[2]}{address.path} {what}. {remedy}")


def _request(waveform: np.ndarray, rate: int, prompt: str, metadata: Mapping[str, Any]) -> bytes:
    samples = np.asarray(waveform, "<f4")
    if samples.ndim != 1 or not samples.size or not np.isfinite(samples).all():
        raise ValueError(
            f"The waveform for {prompt!r:.60} must be mono, finite and not empty. Its shape is {samples.shape}."
        )
    values = {name: value.item() if isinstance(value, np.generic) else value for name, value in metadata.items()}
    scalars = {
        name: value
        for name, value in values.items()
        if isinstance(value, (str, int)) or (isinstance(value, float) and math.isfinite(value))
    }
    request = {
        "protocol_version": PROTOCOL,
        "waveform_f32_base64": base64.b64encode(samples.tobytes()).decode(),
        "num_samples": len(samples),
        "sample_rate": int(rate),
        "prompt": str(prompt),
        "metadata": scalars,
    }
    return json.dumps(request).encode()
