"""The list of routes, from which the application and its description are both made."""

from __future__ import annotations

import enum
import typing
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from mgknn.http import models
from mgknn.http.api.metrics import Metrics
from mgknn.http.collections.registry import Registry, Target
from mgknn.http.collections.view import View
from mgknn.http.points.joining import Joiner

T = TypeVar("T")
#: It returns what goes in the reply's ``result``, or else a whole response.
Handler = Callable[..., Awaitable[Any]]
COMPLETED = {"operation_id": 0, "status": "completed"}


class Access(enum.IntEnum):
    ANYONE, READ, WRITE = range(3)


@dataclass(frozen=True)
class Service:
    registry: Registry
    joiner: Joiner
    metrics: Metrics


@dataclass(frozen=True)
class Call:
    service: Service
    path: dict[str, str]
    options: models.Options

    @property
    def registry(self) -> Registry:
        return self.service.registry

    async def target(self) -> Target:
        return await self.registry.find(self.path["name"])

    async def read(self, function: Callable[[View], T]) -> T:
        return await self.registry.read(await self.target(), function)

    async def write(self, function: Callable[[View], None]) -> dict[str, Any]:
        await self.registry.write(await self.target(), function)
        return COMPLETED


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    access: Access
    handler: Handler
    #: The type of the handler's `body`, if it takes one: a model, or bytes.
    body: type | None
    options: type[models.Options]

    @property
    def is_limited(self) -> bool:
        """Probes and scrapes pass however busy the server is."""
        return self.access != Access.ANYONE and self.path != "/metrics"


class Routes(list[Route]):
    def add(
        self, line: str, access: Access, options: type[models.Options] = models.Options
    ) -> Callable[[Handler], Handler]:
        """The handler's docstring describes the route."""

        def register(handler: Handler) -> Handler:
            method, path = line.split()
            body = typing.get_type_hints(handler).get("body")
            self.append(Route(method, path, access, handler, body, options))
            return handler

        return register
