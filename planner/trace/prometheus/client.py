"""Asking a Prometheus for the engines' counters, a page at a time, and saving the replies."""

import gzip
import json
import math
import re
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

import httpx
import numpy as np

from planner.errors import InputError, check_range
from planner.files import replacing
from planner.trace.intervals import Intervals, check_steps
from planner.trace.nested import Record, object_in, objects_in
from planner.trace.options import parse_duration
from planner.trace.prometheus import names
from planner.trace.prometheus.counters import date
from planner.trace.prometheus.fleet import intervals_of
from planner.trace.prometheus.replies import Series, check_reply, check_samples, series_in
from planner.trace.source import MAX_DOCUMENT

TOKEN_VARIABLE = "SERVECAST_PROMETHEUS_TOKEN"
PAGE_STEPS = 480  # far below Prometheus' 11,000 points a series, since a fleet has many series
PROBE_S = 600
FRESH = 1.2  # in steps: the oldest sample that may stand for an instant
MATCHER = re.compile(r'\s*[a-zA-Z_]\w*\s*(?:=~|!~|!=|=)\s*"(?:[^"\\\n]|\\.)*"\s*')


@dataclass(frozen=True)
class Query:
    """Each field is the flag of the same name."""

    start: str = "1h"
    end: str = "now"
    step: str | None = None
    match: tuple[str, ...] = ()
    timeout: str = "60s"

    def selector(self, metrics: frozenset[str]) -> str:
        matchers = []
        for text in self.match:
            name, equals, value = text.partition("=")
            if equals and re.fullmatch(r"[a-zA-Z_]\w*", name) and not value.startswith(('"', "~")):
                text = f"{name}={json.dumps(value, ensure_ascii=False)}"
            if not (MATCHER.fullmatch(text) and text.isprintable()):
                raise InputError(
                    f"Cannot read --match {text!r}. Give one label each time, as in "
                    "--match namespace=chat or --match 'pod=~\"llama-.*\"'."
                )
            matchers.append(text)
        return "{" + ",".join([f'__name__=~"{names.pattern(metrics)}"', *matchers]) + "}"


@dataclass(frozen=True)
class Prometheus:
    client: httpx.Client = field(repr=False)
    timeout_s: float
    token: str = field(repr=False)

    def ask(self, path: str, **parameters: Any) -> list[Record]:
        """The series of a reply that is whole. No error repeats the token, even if a reply does."""
        try:
            status, body = self._get(path, parameters)
        except httpx.TimeoutException:
            raise InputError(
                f"Prometheus did not answer within {self.timeout_s:g} s. Raise --timeout, or ask "
                "for fewer series with --match."
            ) from None
        except httpx.HTTPError as error:
            reason = self._hidden(str(error)).rstrip(".")
            raise InputError(f"Cannot query Prometheus: {reason}. Check its URL.") from None
        if 300 <= status < 400:
            raise InputError(
                f"The URL redirects (HTTP {status}), often to a login page. No redirect is "
                "followed, so that a token goes only where you sent it. Give Prometheus' own URL."
            )
        if status in (401, 403):
            remedy = "Check the token" if self.token else f"Set {TOKEN_VARIABLE} to a bearer token"
            raise InputError(f"Prometheus refused the query (HTTP {status}). {remedy}.")
        try:
            reply = object_in(json.loads(body))
        except (ValueError, RecursionError):
            reply = {}
        said = {k: self._hidden(str(reply[k])) for k in ("error", "warnings") if reply.get(k)}
        check_reply(reply | said)
        result = object_in(reply.get("data")).get("result")
        if status != 200 or not isinstance(result, list):
            raise InputError(
                f"The answer (HTTP {status}) is not a whole reply of Prometheus' query API. Check "
                "that it is up, and that the URL is its root, as in http://prometheus:9090."
            )
        return objects_in(result)

    def _get(self, path: str, parameters: dict[str, Any]) -> tuple[int, bytearray]:
        deadline, body = time.monotonic() + self.timeout_s, bytearray()
        with self.client.stream("GET", f"api/v1/{path}", params=parameters) as response:
            for part in response.iter_bytes():
                body += part
                if time.monotonic() > deadline:  # httpx times only the silences
                    raise httpx.ReadTimeout("")
                if len(body) > MAX_DOCUMENT:
                    raise InputError("A reply is too large. Ask for fewer series with --match.")
        return response.status_code, body

    def _hidden(self, text: str) -> str:
        """A message may quote the token with escapes added."""
        pattern = r"\\*".join(map(re.escape, self.token.replace("\\", "")))
        return re.sub(pattern, "[token]", text) if pattern else text


def fetch_metrics(
    url: str,
    query: Query,
    path: Path,
    token: str = "",
    on_progress: Callable[[float], None] = lambda _: None,
) -> tuple[Intervals, list[str]]:
    """Save the replies as JSON lines. Nothing is written unless they cover the whole range."""
    now, token = time.time(), token.strip()
    start, end = _instant(query.start, "--start", now), _instant(query.end, "--end", now)
    if not 0 <= start < end <= now + 1:
        raise InputError("That is not a range in the past. Check --start and --end.")
    if not re.fullmatch(r"[!-~]*", token):
        raise InputError("The token has a space or a character that none has. Give it alone.")
    timeout_s = parse_duration(query.timeout, "--timeout")
    check_range("--timeout in seconds", timeout_s, 0.001, 86_400)
    step = parse_duration(query.step or "1s", "--step")
    check_range("--step in seconds", step, 1)
    selector, series, samples = query.selector(names.READ), [], 0
    with (
        httpx.Client(
            base_url=_root(url, token),
            headers={"Authorization": f"Bearer {token}"} if token else {},
            timeout=timeout_s,
            follow_redirects=False,
        ) as client,
        replacing(path) as draft,
        gzip.open(draft, "wt", 1) if path.suffix == ".gz" else draft.open("w") as file,
    ):
        prometheus = Prometheus(client, timeout_s, token)
        latest = _latest_counts(prometheus, query, end)
        # Any other step would beat against the scrapes, in false bursts.
        scrape_s = round(max(float(np.median(np.diff(each.times))) for each in latest))
        asked, step = step, math.ceil(max(step, scrape_s))
        check_steps(step, (end - start) / step, "Give a --step")
        # Prometheus would repeat a sample for five minutes, and an outage would end in a burst.
        fresh = f"last_over_time({selector}[{math.ceil(FRESH * step)}s])"
        for first, last in _pages(start, end, step):
            result = prometheus.ask("query_range", query=fresh, start=first, end=last, step=step)
            result = [{key: each.get(key) for key in ("metric", "values")} for each in result]
            reply = {"status": "success", "data": {"resultType": "matrix", "result": result}}
            page = list(series_in(reply))
            check_samples(samples := samples + sum(len(each.times) for each in page))
            series += page
            file.write(json.dumps(reply, separators=(",", ":")) + "\n")
            on_progress((last - start) / (end - start))
        _check_covered(series, start, end, step)
        _check_servers(series, latest, start, end - step)
        intervals, notes = intervals_of(series, None)
    if query.step and step != asked:
        notes.append(f"--step was raised to {step} s: whole seconds, and no less than a scrape.")
    return intervals, notes


def _root(url: str, token: str) -> httpx.URL:
    """Messages leave the URL out, since it may hold a password."""
    try:
        parsed = httpx.URL(url)
    except httpx.InvalidURL:
        parsed = httpx.URL()
    if parsed.scheme not in ("http", "https") or not parsed.host or parsed.query:
        raise InputError("Give the root of Prometheus and no query, as in http://prometheus:9090.")
    if parsed.userinfo and token:
        raise InputError("There is both a token and a password in the URL. Give only one.")
    return parsed.copy_with(path=re.sub(r"/api/v1(/query(_range)?)?/?$", "/", parsed.path))


def _instant(text: str, flag: str, now: float) -> int:
    """Whole seconds since 1970, from `now`, a time ago, those seconds, or a date."""
    ago = text.removeprefix("now").removeprefix("-")
    if re.fullmatch(r"\d{9,10}(\.\d*)?", text):
        return int(float(text))
    if not ago or re.fullmatch(r"([\d.]+[a-z]+)+", ago):
        return int(now - parse_duration(ago or "0", flag))
    try:
        if (moment := datetime.fromisoformat(text)).tzinfo:
            return int(moment.timestamp())
    except ValueError:
        pass
    raise InputError(
        f"Cannot read {flag} {text!r}. Give a time ago, such as 6h, or a date with its zone, such "
        "as 2026-09-14T09:00:00Z."
    )


def _latest_counts(prometheus: Prometheus, query: Query, end: int) -> list[Series]:
    """The request counters' last samples, as they were scraped."""
    counts = query.selector(frozenset(names.ENDED))
    found = prometheus.ask("query", query=f"{counts}[{PROBE_S}s]", time=end)
    if not (latest := [each for each in series_in(found) if len(each.times) > 1]):
        raise InputError(
            f"Prometheus has no request counters of vLLM or SGLang in the {PROBE_S // 60} minutes "
            f"up to {date(end)}. Check --end and --match, and that it scrapes the servers; SGLang "
            "needs --enable-metrics."
        )
    return latest


def _pages(start: int, end: int, step: int) -> Iterator[tuple[int, int]]:
    for first in range(start, end + 1, PAGE_STEPS * step):
        yield first, min(first + (PAGE_STEPS - 1) * step, end)


def _check_servers(series: list[Series], latest: list[Series], start: int, end: int) -> None:
    """A proxy may leave a store out of a reply without marking it as partial."""

    def addresses(found: Iterable[Series]) -> set[tuple[str | None, ...]]:
        return {tuple(map(each.labels.get, names.ADDRESSES)) for each in found}

    inside = (each for each in latest if ((start < each.times) & (each.times < end)).any())
    if missing := addresses(inside) - addresses(series):
        raise InputError(
            f"Prometheus gave a partial reply: it lacks {len(missing):,} of the servers that "
            "another query found. Query again once all of its stores answer."
        )


def _check_covered(series: list[Series], start: int, end: int, step: int) -> None:
    times = [each.times for each in series if len(each.times)]
    if not times:
        raise InputError(f"Prometheus has no samples from {date(start)} to {date(end)}.")
    first, last = min(each[0] for each in times), max(each[-1] for each in times)
    if first > start + 2 * step or last < end - 2 * step:
        raise InputError(
            f"Prometheus has only {date(first)} to {date(last)}, of {date(start)} to {date(end)}. "
            "If that part is enough, give it as --start and --end."
        )
    instants = np.unique(np.concatenate(times))
    if (gaps := np.diff(instants)).max(initial=0) > max(PROBE_S, 3 * step):
        before, after = instants[gaps.argmax() :][:2]
        raise InputError(
            f"Prometheus has no samples from {date(before)} to {date(after)}. Choose a range "
            "that it has whole, with --start and --end."
        )
