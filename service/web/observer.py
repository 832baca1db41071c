"""A request id, a log line and metrics for every request."""

import logging
import re
import secrets
import time

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from service.logs import log
from service.problems import internal_error, to_problem
from service.web.responses import problem_response

_REQUEST_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_SECONDS = (0.001, 0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 60, 300)
_POLLED = frozenset({"/healthz", "/readyz", "/metrics"})


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("gradstitch_requests", "Requests", ["route", "status"], registry=registry)
        self.seconds = Histogram(
            "gradstitch_request_seconds", "Time to answer", ["route"], buckets=_SECONDS, registry=registry
        )
        self.stages = Counter("gradstitch_stage_seconds", "Time in each stage", ["stage"], registry=registry)


class Observer:
    """Handlers add to a request's log line through `request.state.log`."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started = time.perf_counter()
        given = Headers(scope=scope).get("x-request-id", "")
        request_id = given if _REQUEST_ID.fullmatch(given) else secrets.token_hex(8)
        line = {"requestId": request_id, "method": scope["method"], "path": scope["path"][:200], "status": 0}
        scope.setdefault("state", {})["log"] = line

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                line["status"] = message["status"]
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", request_id.encode())]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception:
            log.exception("unhandled error", extra={"fields": {"requestId": request_id}})
            if not line["status"]:
                await problem_response(to_problem(internal_error()))(scope, receive, send_with_id)

        seconds = time.perf_counter() - started
        # The route, not the path: a client must not be able to make up labels.
        route = getattr(scope.get("route"), "path", "other")
        self._metrics.requests.labels(route, line["status"]).inc()
        self._metrics.seconds.labels(route).observe(seconds)
        if route not in _POLLED:
            level = logging.ERROR if line["status"] == 500 else logging.INFO
            log.log(level, "request", extra={"fields": line | {"ms": round(seconds * 1000, 1)}})
        return None
