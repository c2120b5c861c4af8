"""What Prometheus reads at ``/metrics``."""

from __future__ import annotations

import os
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

_SECONDS = 0.001, 0.002, 0.004, 0.008, 0.015, 0.03, 0.06, 0.125, 0.25, 0.5, 1, 2.5, 10, 60


class Metrics:
    """Each series names its process, since any of those that share a port may answer a scrape."""

    def __init__(self) -> None:
        self.registry, self._process = CollectorRegistry(), os.getpid()
        requests = Counter(
            "mgknn_http_requests",
            "Requests that have ended.",
            ["process", "route", "status"],
            registry=self.registry,
        )
        seconds = Histogram(
            "mgknn_http_request_seconds",
            "From a request's headers to its reply.",
            ["process", "route"],
            buckets=_SECONDS,
            registry=self.registry,
        )
        self._count, self._time = cache(requests.labels), cache(seconds.labels)
        self.in_flight = Gauge(
            "mgknn_http_requests_in_flight",
            "Requests that count towards the limit.",
            ["process"],
            registry=self.registry,
        ).labels(self._process)
        self.joined = Histogram(
            "mgknn_http_joined_queries",
            "Single queries that were searched as one batch.",
            ["process"],
            buckets=[2**n for n in range(9)],
            registry=self.registry,
        ).labels(self._process)

    def record(self, route: str, status: int, seconds: float) -> None:
        self._count(self._process, route, status).inc()
        self._time(self._process, route).observe(seconds)
