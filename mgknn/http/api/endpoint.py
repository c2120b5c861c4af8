"""The life of a request: its key, its limits, its deadline, and how each failure is told."""

from __future__ import annotations

import asyncio
import logging
import time
from dataclasses import dataclass
from typing import Any

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from mgknn.errors import ClusterError, DeadlineError
from mgknn.http import limits, models
from mgknn.http.api.guards import Admission, Body, Keys
from mgknn.http.api.table import Access, Call, Route, Service
from mgknn.http.limits import Rejection

logger = logging.getLogger("mgknn.http")

#: In logs and metrics, a client that hung up.
HUNG_UP = 499
_LONGEST_MESSAGE = 1000
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


def as_json(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, _HEADERS.get(status), "application/json")


def _explained(error: Exception) -> tuple[int, str]:
    if isinstance(error, Rejection):
        return error.status, str(error)
    if isinstance(error, ClientDisconnect):
        return HUNG_UP, ""
    if isinstance(error, RecursionError):
        return 400, f"The JSON is nested too deeply: {limits.DEPTH} levels are allowed."
    if isinstance(error, ValueError):
        return 400, str(error)
    if isinstance(error, ClusterError | OSError | MemoryError):
        logger.error("%s: %s", type(error).__name__, error)
        return 504 if isinstance(error, DeadlineError) else 503, str(error)
    logger.error("A request failed", exc_info=error)
    return 500, "The server failed. Its log says how."


@dataclass(frozen=True)
class Endpoint:
    """The ASGI application of one route."""

    route: Route
    service: Service
    keys: Keys
    admission: Admission
    timeout: float

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, began, status = Request(scope, receive), time.perf_counter(), 200

        def wrapped(**content: object) -> Response:
            return as_json({**content, "time": time.perf_counter() - began}, status)

        try:
            self.keys.check(request.headers, self.route.access)
            if self.route.access == Access.ANYONE:  # Probes pass however busy the server is.
                reply = await self.route.handler(Call(self.service, {}, models.Options()))
                await reply(scope, receive, send)
                return
            # The place is kept until the reply is handed over, so that replies are bounded too.
            with self.admission.place() as body:
                result = await self._answer(request, body)
                reply = (
                    result if isinstance(result, Response) else wrapped(result=result, status="ok")
                )
                await reply(scope, receive, send)
        except Exception as error:
            status, message = _explained(error)
            await wrapped(status={"error": message[:_LONGEST_MESSAGE]})(scope, receive, send)
        finally:
            self._record(request, status, time.perf_counter() - began)

    async def _answer(self, request: Request, body: Body) -> Any:
        options = self._options(request)
        seconds = min(self.timeout, options.timeout or self.timeout)
        call, arrived = Call(self.service, request.path_params, options), False
        try:
            async with asyncio.timeout(seconds) as deadline:
                async for chunk in request.stream():
                    body.add(chunk)
                arrived = True
                return await self._unless_hung_up(request, deadline, call, body)
        except TimeoutError:
            if not deadline.expired():
                raise
            if not arrived:
                raise Rejection(f"The body did not arrive within {seconds} s.", 408) from None
            raise Rejection(
                f"The request did not finish within {seconds} s. If it was a write, it took "
                "effect whole or not at all.",
                504,
            ) from None

    def _options(self, request: Request) -> models.Options:
        if request.headers.get("content-encoding", "identity") != "identity":
            raise Rejection("Content-Encoding is not supported. Send the body as it is.")
        self.admission.check_size(int(request.headers.get("content-length", 0)))
        if not request.scope["query_string"]:
            return self.route.options()
        return models.converted({**request.query_params}, self.route.options, "The URL", False)

    async def _unless_hung_up(
        self, request: Request, deadline: asyncio.Timeout, call: Call, body: Body
    ) -> Any:
        async def watch() -> None:
            await request.receive()  # After the body, only a disconnection can come.
            if not deadline.expired():
                deadline.reschedule(0)

        watcher = asyncio.create_task(watch())
        try:
            if (kind := self.route.body) is None:
                return await self.route.handler(call)
            if kind is bytes:
                return await self.route.handler(call, body.take())
            if body.size > limits.HEAD:
                given: object = await asyncio.to_thread(lambda: models.decode(body.take(), kind))
            else:
                given = models.decode(body.take() or b"{}", kind)
            return await self.route.handler(call, given)
        except asyncio.CancelledError:
            if watcher.done():
                raise ClientDisconnect from None
            raise
        finally:
            watcher.cancel()

    def _record(self, request: Request, status: int, seconds: float) -> None:
        """Nothing but a collection's name comes from the request: even an error can quote it."""
        route = f"{self.route.method} {self.route.path}"
        self.service.metrics.record(route, status, seconds)
        if self.route.access == Access.WRITE or (status != 200 and self.route.access):
            name, peer = request.path_params.get("name", "")[:255], request.client
            level = logging.INFO if status == 200 else logging.WARNING
            who = peer.host if peer else "-"
            logger.log(level, "%s %s %r %d %.1f ms", who, route, name, status, 1000 * seconds)
