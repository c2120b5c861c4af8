"""The scheduler's tasks, which only its own objects describe."""

from __future__ import annotations

import uuid
from collections.abc import Iterable, Iterator
from typing import Any


def _unfinished_results(tasks: Iterable[Any]) -> Iterator[Any]:
    """The tasks that depend on these, or are among them, and that a client is waiting for."""
    seen = set(waiting := list(tasks))
    while waiting:
        task = waiting.pop()
        if task.who_wants and task.state not in ("memory", "erred"):
            yield task
        waiting += (unseen := task.dependents - seen)
        seen |= unseen


def awaited_keys(scheduler: Any, keys: Iterable[str]) -> list[Any]:
    """The results that clients wait for, and that need one of these keys."""
    return [task.key for task in _unfinished_results(filter(None, map(scheduler.tasks.get, keys)))]


def keys_held_up(scheduler: Any, worker: str, client: str) -> set[Any]:
    """The tasks that a worker has been given, and that `client` waits for a result of."""
    wanter, state = scheduler.clients.get(client), scheduler.workers.get(worker)
    return {
        task.key
        for task in (state.processing if state else ())
        if any(wanter in result.who_wants for result in _unfinished_results([task]))
    }


def cancel(scheduler: Any, keys: list[Any], why: str) -> None:
    """For every client, and with a message. ``Client.cancel`` is for one, from its process."""
    scheduler.report({"op": "cancelled-keys", "keys": keys, "reason": "mgknn", "msg": why})
    for client in {each.client_key for key in keys for each in scheduler.tasks[key].who_wants}:
        scheduler.client_releases_keys(keys, client, f"mgknn-{uuid.uuid4().hex}")
