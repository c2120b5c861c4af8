"""Operators' settings, kept in ``dask.config`` under ``mgknn``."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from importlib import resources
from typing import Any

import dask.config
import yaml
from dask.utils import parse_bytes, parse_timedelta

dask.config.update_defaults(
    yaml.safe_load(resources.files("mgknn").joinpath("mgknn.yaml").read_text())
)


@functools.lru_cache(typed=True)
def _parse(value: Any, kind: str) -> Any:
    return parse_bytes(value) if kind == "size" else parse_timedelta(value)


def _positive(name: str, kind: str, or_zero: bool = False) -> float:
    value = dask.config.get(f"mgknn.{name}")
    try:
        if (number := _parse(value, kind)) > 0 or (or_zero and number == 0):
            return float(number)
    except (ValueError, TypeError, KeyError, IndexError):
        pass
    raise ValueError(f"The setting mgknn.{name} must be a positive {kind}, not {value!r}.")


def size(name: str) -> int:
    """A setting in bytes."""
    return int(_positive(name, "size"))


def cache_size() -> float:
    """In bytes; infinite if there is no limit."""
    unlimited = dask.config.get("mgknn.cache-size") is None
    return math.inf if unlimited else _positive("cache-size", "size", or_zero=True)


def flag(name: str) -> bool:
    value = dask.config.get(f"mgknn.{name}")
    # Dask turns the environment's "False" into a boolean, but not its "false".
    if str(value).lower() not in ("true", "false", "1", "0"):
        raise ValueError(f"The setting mgknn.{name} must be true or false, not {value!r}.")
    return str(value).lower() in ("true", "1")


@dataclass(frozen=True)
class Limits:
    """The settings that travel with a call to the workers that serve it. Times are in seconds."""

    stall: float
    recovery: float
    busy: float
    kill: bool
    kill_limit: int
    exchange: str = "auto"
    #: The trace that is to get the call's spans, if any.
    trace: str = ""

    @classmethod
    def current(cls) -> Limits:
        exchange = dask.config.get("mgknn.exchange")
        if exchange not in ("auto", "dask", "nccl"):
            raise ValueError(
                f"The setting mgknn.exchange must be 'auto', 'dask' or 'nccl', not {exchange!r}. "
                "UCX is chosen by the cluster's protocol."
            )
        return cls(
            stall=_positive("stall-timeout", "duration"),
            recovery=_positive("recovery-timeout", "duration"),
            busy=_positive("busy-timeout", "duration"),
            kill=flag("kill"),
            kill_limit=int(_positive("kill-limit", "count")),
            exchange=exchange,
        )

    @property
    def tick(self) -> float:
        """The interval between two signs of life."""
        return min(0.25, self.stall / 8)
