"""A teacher behind an OpenAI-compatible chat completions API, such as vLLM's or llama.cpp's."""

import re
import threading
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing, suppress
from multiprocessing.pool import ThreadPool
from typing import Any

import httpx

from smokyquartz.core.errors import QuartzError, suggestion
from smokyquartz.core.retries import is_transient, requested_wait, retry
from smokyquartz.core.store.facts import Json
from smokyquartz.core.store.files import digest_json
from smokyquartz.data.labelling.labels import CUT_OFF, FAILED, REFUSED, UNREADABLE, Answer
from smokyquartz.data.labelling.rubric import Rubric
from smokyquartz.data.readers.remote import is_http, redact_url

KEY_VARIABLE = "QUARTZ_API_KEY"

_DEFAULT_REQUEST = {"temperature": 0, "max_tokens": 1024}
_TIMEOUT = httpx.Timeout(600, connect=10)  # a request may wait in the server's queue
_REFUSING_STATUSES = (400, 413, 422)  # of one text, as when it is too long or is filtered
_LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|::1")
_MAX_EXPLANATION = 1000


class _TransientError(Exception):
    """A failure that is worth retrying."""

    def __init__(self, description: str, retry_after: float = 0) -> None:
        super().__init__(description)
        self.retry_after = retry_after


class EndpointTeacher:
    """Asks a chat model for each text's score, with `concurrency` requests at a time.

    `request` has more fields for each request's body; None leaves a default one out. Without a
    `model`, the endpoint must serve just one. No redirect is followed, so that the texts and the
    key go to no other address.
    """

    def __init__(
        self,
        url: str,
        model: str | None,
        rubric: Rubric,
        key: str,
        request: Mapping[str, Any],
        concurrency: int,
    ) -> None:
        self._url, self._shown_url = _parse_url(url), redact_url(url)
        self._rubric, self._concurrency, self._key = rubric, concurrency, key.strip()
        if not re.fullmatch(r"[!-~]*", self._key):
            raise QuartzError(f"The API key ({KEY_VARIABLE}) has a space or a non-ASCII character.")
        if reserved := {"model", "messages", "stream"} & request.keys():
            raise QuartzError(f"--request cannot set '{min(reserved)}'.")
        self._request = {k: v for k, v in {**_DEFAULT_REQUEST, **request}.items() if v is not None}
        self._has_answered, self._stopped = False, threading.Event()
        self._client = httpx.Client(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else None,
            timeout=_TIMEOUT,
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=concurrency),
            trust_env=not _LOOPBACK.fullmatch(self._url.host),  # which no proxy should see
        )
        self.name = model or self._only_model()
        self.digest = digest_json([self.name, rubric.text, float(rubric.low), float(rubric.high)])[
            :16
        ]

    def score(self, texts: Sequence[str]) -> Generator[tuple[int, Answer]]:
        """Yield each text's position and its answer, as they arrive. Call it once."""
        # This pool's threads are daemons, so Ctrl-C does not wait for the requests under way.
        with closing(self._client), ThreadPool(self._concurrency) as pool:
            try:
                # The first goes alone, so that a wrong address, key or field costs one request.
                yield from enumerate(map(self._ask, texts[:1]))
                rest = range(1, len(texts))
                yield from pool.imap_unordered(lambda i: (i, self._ask(texts[i])), rest)
            finally:
                self._stopped.set()

    def _ask(self, text: str) -> Answer:
        messages = [{"role": "user", "content": self._rubric.prompt(text)}]
        request = self._request
        try:
            status, body = self._send(
                "chat/completions", request | {"model": self.name, "messages": messages}
            )
        except _TransientError as error:
            return Answer(problem=FAILED, explanation=str(error))
        if status not in _REFUSING_STATUSES:
            return self._read_completion(body)
        if (adapted := _without_unsupported_default(request, body)) != request:
            self._request = adapted
            return self._ask(text)
        return Answer(problem=REFUSED, explanation=self._describe_error(status, body))

    def _read_completion(self, body: Any) -> Answer:
        try:
            choice, usage = body["choices"][0], body.get("usage") or {}
            reply = choice["message"].get("content") or choice["message"].get("refusal") or ""
            if isinstance(reply, list):
                reply = "".join(part.get("text", "") for part in reply)
            tokens = [_count(usage.get(name)) for name in ("prompt_tokens", "completion_tokens")]
            explanation = self._without_secrets(reply)[-_MAX_EXPLANATION:]
        except (LookupError, TypeError, AttributeError, ValueError):
            return Answer(problem=FAILED, explanation=self._describe_error(200, body))
        # A score in a reply that was cut off may be one that the model was still weighing.
        if choice.get("finish_reason") == "length":
            return Answer(None, CUT_OFF, explanation, *tokens)
        score = self._rubric.read_score(reply)
        return Answer(score, UNREADABLE if score is None else None, explanation, *tokens)

    def _only_model(self) -> str:
        try:
            names = [str(model["id"]) for model in self._send("models", None)[1]["data"]]
        except (_TransientError, LookupError, TypeError):
            names = []
        if len(names) != 1:
            hint = suggestion("", map(self._without_secrets, names[:20])) if names else ""
            raise QuartzError(f"Name a model of {self._shown_url} with --teacher. {hint}")
        return names[0]

    def _send(self, path: str, body: Json | None) -> tuple[int, Any]:
        """Return a response's status and JSON, retrying after transient failures."""
        return retry(
            lambda: self._send_once(path, body),
            lambda error: error.retry_after if isinstance(error, _TransientError) else None,
            self._stopped.wait,
        )

    def _send_once(self, path: str, body: Json | None) -> tuple[int, Any]:
        url = self._url.copy_with(path=f"{self._url.path.rstrip('/')}/{path}")
        try:
            response = self._client.request("POST" if body else "GET", url, json=body)
        except httpx.RequestError as error:
            problem = self._without_secrets(f"{type(error).__name__}: {error}")
            if (
                isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
                and not self._has_answered
            ):
                raise QuartzError(
                    f"Cannot reach {self._shown_url} ({problem}). Check --endpoint, and that the "
                    "server is running."
                ) from None
            raise _TransientError(problem) from None
        self._has_answered, status, content = True, response.status_code, response.text
        with suppress(ValueError, RecursionError):
            content = response.json()
        if status == 200 or status in _REFUSING_STATUSES:
            return status, content
        if status in (401, 403):  # the body may quote a part of the key
            advice = "Check the key in" if self._key else "Put its API key in"
            raise QuartzError(f"{self._shown_url} answered {status}. {advice} {KEY_VARIABLE}.")
        problem = self._describe_error(status, content)
        is_unpaid = _error_fields(content).get("code") == "insufficient_quota"
        if is_transient(status) and not is_unpaid:
            raise _TransientError(problem, requested_wait(response.headers))
        hint = "" if is_unpaid else "\nCheck --teacher, and --endpoint, which usually ends in /v1."
        raise QuartzError(f"{self._shown_url} answered {problem}{hint}")

    def _describe_error(self, status: int, body: Any) -> str:
        message = self._without_secrets(str(_error_fields(body).get("message", body)))
        return f"{status}: {' '.join(message.split())[:300]}"

    def _without_secrets(self, text: str) -> str:
        """Hide the key and the URL's credentials, which a server may echo."""
        for secret in filter(None, [self._key, self._url.password, self._url.query.decode()]):
            text = text.replace(secret, "<KEY>")
        return text.encode(errors="replace").decode()  # JSON can hold a lone surrogate


def _parse_url(url: str) -> httpx.URL:
    """Return the API's base URL. A bare host gets /v1, and the completions' own path is cut off."""
    with suppress(httpx.InvalidURL, ValueError):
        if is_http(url) and (parsed := httpx.URL(url)).host and 0 <= (parsed.port or 0) < 2**16:
            parsed.raw_host.decode().encode("idna")  # raises for an empty or overlong label
            path = parsed.path.rstrip("/").removesuffix("/chat/completions")
            return parsed.copy_with(path=path if parsed.path != "/" else "/v1")
    raise QuartzError("--endpoint is not a URL such as http://127.0.0.1:8000/v1.")


def _count(tokens: object) -> int:
    """Read a count of tokens. One that is missing or absurd is 0, and does not void the score."""
    return int(tokens) if isinstance(tokens, int | float) and 0 <= tokens < 2**32 else 0


def _error_fields(body: Any) -> Json:
    error = body.get("error", body) if isinstance(body, dict) else None
    return error if isinstance(error, dict) else {}


def _without_unsupported_default(request: Json, body: Any) -> Json:
    """Adapt a request to OpenAI's reasoning models, which refuse both of the default fields."""
    error, adapted = _error_fields(body), dict(request)
    if error.get("code") in ("unsupported_parameter", "unsupported_value"):
        if error.get("param") == "temperature":
            adapted.pop("temperature", None)
        elif error.get("param") == "max_tokens" and "max_tokens" in adapted:
            adapted.setdefault("max_completion_tokens", adapted.pop("max_tokens"))
    return adapted
