"""A reward from a scoring server, over verl-omni's protocol. A failure raises, and never becomes a score."""

import base64
import json
import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

import numpy as np
import urllib3

PROTOCOL = "1"
FIRST_WAIT = 0.5  # seconds, and doubling
RETRIED_STATUSES = frozenset({408, 429, *range(500, 600)})


class ScorerError(RuntimeError):
    """The server gave no score."""


class _Retry(urllib3.Retry):
    """urllib3's retries, with a wait before the first one too."""

    def get_backoff_time(self) -> float:
        return FIRST_WAIT * 2 ** (len(self.history) - 1)


class HttpScorer:
    """A reward function. Each waveform is one request, with the row's scalar columns as its metadata."""

    def __init__(self, url: str, timeout: float = 120, retries: int = 2, *, workers: int = 4) -> None:
        if urlsplit(url).scheme not in ("http", "https"):
            raise ValueError(f"url={url!r} must begin with http:// or https://.")
        if not timeout > 0 or retries < 0 or workers < 1:
            raise ValueError(f"{timeout=} and {workers=} must be above 0, and {retries=} at least 0.")
        self.__name__ = "http_scorer"
        self._url = url
        self._timeout = timeout
        self._workers = workers
        self._tries = 1 + retries
        self._retry = _Retry(
            total=retries,
            allowed_methods={"POST"},
            status_forcelist=RETRIED_STATUSES,
            raise_on_status=False,
            respect_retry_after_header=False,
        )

    def __call__(
        self, prompts: Sequence[str], waveforms: Sequence[np.ndarray], sample_rate: int, **others: object
    ) -> list[float]:
        columns = {}
        for name, values in others.items():
            if name != "completions" and isinstance(values, list) and len(values) == len(prompts):
                columns[name] = values

        def score(row: int) -> float:
            metadata = {name: values[row] for name, values in columns.items()}
            body = _request(waveforms[row], sample_rate, prompts[row], metadata)
            return self._parse_score(self._post(connections, body))

        # After an error, `map` cancels the requests that have not started.
        with _connections(self._url, self._workers) as connections, ThreadPoolExecutor(self._workers) as threads:
            return list(threads.map(score, range(len(prompts))))

    def _post(self, connections: urllib3.PoolManager, body: bytes) -> bytes:
        try:
            reply = connections.request(
                "POST",
                self._url,
                body=body,
                headers={"Content-Type": "application/json"},
                timeout=self._timeout,
                retries=self._retry,
                redirect=False,
            )
        except urllib3.exceptions.MaxRetryError as error:  # its own message would show the whole URL, with any key
            raise self._out_of_tries(f"{type(error.reason).__name__}: {error.reason}") from error.reason
        except urllib3.exceptions.HTTPError as error:
            raise self._error(f"gave {type(error).__name__}", "Check the address and the server's log.") from error
        found = f"status {reply.status}: {reply.data[:200]!r}"
        if reply.status in RETRIED_STATUSES:
            raise self._out_of_tries(found)
        if reply.status != 200:
            raise self._error(f"answered with {found}", "Check the address and the server's log.")
        return reply.data

    def _parse_score(self, text: bytes) -> float:
        try:
            reply = json.loads(text, parse_int=float)
        except ValueError:
            reply = None
        if not isinstance(reply, dict):
            reply = {}
        if "error" in reply:
            raise self._error(f"reported an error: {reply['error']!r:.300}", "Check the server's log.")
        score = reply.get("score")
        if not isinstance(score, float) or not math.isfinite(score):
            raise self._error(f"answered {text[:200]!r}", 'It must answer with a finite number: {"score": 0.5}.')
        return score

    def _out_of_tries(self, last: str) -> ScorerError:
        return self._error(f"failed {self._tries} time(s), last with {last}", "Check it, or raise timeout or retries.")

    def _error(self, what: str, remedy: str) -> ScorerError:
        address = urlsplit(self._url)  # without its password or query, which may hold a key
        return ScorerError(f"The scorer at {address.netloc.rpartition('@')[2]}{address.path} {what}. {remedy}")


def _connections(url: str, count: int) -> urllib3.PoolManager:
    """A connection pool that goes through the environment's proxy for `url`, if there is one."""
    address = urlsplit(url)
    proxy = getproxies().get(address.scheme)
    if not proxy or proxy_bypass(address.netloc):
        return urllib3.PoolManager(maxsize=count)
    if "://" not in proxy:
        proxy = f"http://{proxy}"
    login = unquote(urllib3.util.parse_url(proxy).auth or "")
    return urllib3.ProxyManager(proxy, maxsize=count, proxy_headers=urllib3.make_headers(proxy_basic_auth=login))


def _request(waveform: np.ndarray, rate: int, prompt: str, metadata: Mapping[str, object]) -> bytes:
    """The JSON body for one waveform."""
    samples = np.asarray(waveform, "<f4")
    if samples.ndim != 1 or not samples.size or not np.isfinite(samples).all():
        raise ValueError(
            f"The waveform for {prompt!r:.60} must be mono, finite and not empty. Its shape is {samples.shape}."
        )
    scalars = {}
    for name, value in metadata.items():
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, (str, int)) or (isinstance(value, float) and math.isfinite(value)):
            scalars[name] = value
    request = {
        "protocol_version": PROTOCOL,
        "waveform_f32_base64": base64.b64encode(samples.tobytes()).decode(),
        "num_samples": len(samples),
        "sample_rate": int(rate),
        "prompt": str(prompt),
        "metadata": scalars,
    }
    return json.dumps(request).encode()
