"""The life of a request: its key, its limits, its deadline, and how each failure is told."""

from __future__ import annotations

import asyncio
import logging
import time
import traceback
from dataclasses import dataclass
from typing import Any

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from mgknn.errors import ClusterError, DeadlineError
from mgknn.http import limits, models
from mgknn.http.api.guards import Admission, Keys, Place
from mgknn.http.api.table import Access, Call, Route, Service
from mgknn.http.limits import Rejection
from mgknn.storage.epochs import Ousted

logger = logging.getLogger("mgknn.http")

#: In logs and metrics, a client that hung up.
HUNG_UP = 499
_LONGEST_MESSAGE = 1000
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


def as_json(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, _HEADERS.get(status), "application/json")


async def _send_and_drain(reply: Response, send: Send) -> None:
    """The server holds back the last message until the client has taken the rest."""
    await send({"type": "http.response.start", "status": 200, "headers": reply.raw_headers})
    await send({"type": "http.response.body", "body": reply.body, "more_body": True})
    await send({"type": "http.response.body"})


def _explained(error: Exception) -> tuple[int, str]:
    if isinstance(error, Rejection):
        return error.status, str(error)
    if isinstance(error, ClientDisconnect):
        return HUNG_UP, ""
    if isinstance(error, RecursionError):
        return 400, f"The JSON is nested too deeply: {limits.DEPTH} levels are allowed."
    if isinstance(error, ClusterError | Ousted | OSError | MemoryError):
        logger.error("%s: %s", type(error).__name__, error)
        return 504 if isinstance(error, DeadlineError) else 503, str(error)
    if isinstance(error, ValueError):
        return 400, str(error)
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
            if not self.route.is_limited:
                reply = await self.route.handler(Call(self.service, {}, models.Options()))
                await reply(scope, receive, send)
                return
            with self.admission.place() as place:
                reply = await self._answer(request, place)
                if not isinstance(reply, Response):
                    reply = wrapped(result=reply, status="ok")
                if len(reply.body) <= limits.HEAD:
                    await reply(scope, receive, send)
                else:
                    place.hold(len(reply.body))
                    await _send_and_drain(reply, send)
        except Exception as error:
            status, message = _explained(error)
            traceback.clear_frames(error.__traceback__)  # A cycle there would keep the body.
            await wrapped(status={"error": message[:_LONGEST_MESSAGE]})(scope, receive, send)
        finally:
            self._record(request, status, time.perf_counter() - began)

    async def _answer(self, request: Request, place: Place) -> Any:
        options = self._options(request)
        seconds = min(self.timeout, options.timeout or self.timeout)
        call, arrived = Call(self.service, request.path_params, options), False
        try:
            async with asyncio.timeout(seconds) as deadline:
                async for chunk in request.stream():
                    place.add(chunk)
                arrived = True
                return await self._unless_hung_up(request, deadline, call, place)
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
        self, request: Request, deadline: asyncio.Timeout, call: Call, place: Place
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
                return await self.route.handler(call, place.body())
            if place.size > limits.HEAD:
                given: object = await asyncio.to_thread(lambda: models.decode(place.body(), kind))
            else:
                given = models.decode(place.body() or b"{}", kind)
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
