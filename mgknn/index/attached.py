"""Handles that follow a published name.

A handle is an instance of the published class, but hands each call to a *snapshot*: an ordinary
index or estimator over what has the name just then. So no method can mix two editions, and none
needs to know of this.
"""

from __future__ import annotations

import copy
import functools
import inspect
import operator
import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from mgknn.cluster.client.subscription import Edition, Subscription
from mgknn.deadline import Deadline
from mgknn.errors import ClusterError
from mgknn.index import models
from mgknn.index.index import Index
from mgknn.index.models import PLACE
from mgknn.inputs.lazy import is_lazy

#: Methods that concern the handle itself, by how their names begin.
_OWN = ("close", "fit", "set_", "get_params", "get_metadata_routing", "asearch")
#: These must not be tried on an edition that may be out of date, nor twice.
_WRITES = ("upsert", "delete", "compact", "_update")
#: The snapshots of an edition share one `Index._memo`. By the shards of the edition.
_memos: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()


def follow(subscription: Subscription, client: Any, timeout: float | None) -> Any:
    edition, shards = subscription.hold(Deadline(timeout))
    spec, model = shards.spec, edition.header.model
    if model:
        models.check_known(model, repr(subscription.name))
    place = dict(zip(PLACE, (client, spec.device, spec.replicas, timeout), strict=True))
    kind = models.estimator_class(model.kind) if model else Index
    return _handle(kind, subscription, edition, place)


def _handle(kind: type, subscription: Subscription, edition: Edition, place: dict[str, Any]) -> Any:
    handle: Any = object.__new__(_following(kind))
    # What the user has set, which outranks what is published.
    vars(handle).update(_subscription=subscription, _settings=place)
    handle._show(edition)
    return handle


@functools.cache
def _following(kind: type) -> type:
    look = {"__module__": kind.__module__, "__doc__": kind.__doc__, "_kind": kind}
    return type(kind.__name__, (_Following if kind is Index else _FollowingEstimator, kind), look)


def _is_eager_search(arguments: list[Any]) -> bool:
    """Whether they begin with queries, and nothing that is lazy will outlast the call."""
    if not arguments or any(map(is_lazy, arguments)):
        return False
    return isinstance(arguments[0], list) or hasattr(type(arguments[0]), "shape")


class _Following:
    _kind: Any
    _subscription: Subscription
    _settings: dict[str, Any]
    _edition: Edition
    _given_up: threading.Event | None = None

    def __getattribute__(self, name: str) -> Any:
        own = name.startswith(("_", *_OWN)) and name not in _WRITES
        if own or not inspect.isfunction(getattr(type(self), name, None)):
            return super().__getattribute__(name)

        @functools.wraps(super().__getattribute__(name))
        def call(*arguments: Any, **keywords: Any) -> Any:
            method = operator.methodcaller(name, *arguments, **keywords)
            eager = name not in _WRITES and _is_eager_search([*arguments, *keywords.values()])
            return self._search_assuming(method) if eager else method(self._snapshot())

        return call

    def _read(self, function: Callable[[Any], Any], lasting: bool = False) -> Any:
        method = operator.methodcaller("_read", function, lasting)
        return method(self._snapshot()) if lasting else self._search_assuming(method)

    def _search_assuming(self, method: Callable[[Any], Any]) -> Any:
        """On the latest edition, with no word to the scheduler unless there is a doubt."""
        if (assumed := self._subscription.latest) is None:
            return method(self._snapshot())
        try:
            with self._subscription.assuming(assumed) as (claim, shards):
                result = method(self._over(assumed, shards))
        except ClusterError:
            raise
        except Exception:
            # What is wrong for the old edition may be right for a new one.
            edition, snapshot = self._held()
            if edition is assumed:
                raise
        else:
            if claim.epoch is None:
                return result
            snapshot = self._snapshot()
        return method(snapshot)

    def _held(self) -> tuple[Edition, Any]:
        edition, shards = self._subscription.hold(
            Deadline(self._settings["timeout"], self._given_up)
        )
        snapshot = self._over(edition, shards)
        if edition is not self._edition:
            self._show(edition)
        return edition, snapshot

    def _snapshot(self) -> Any:
        return self._held()[1]

    def _over(self, edition: Edition, shards: Any) -> Any:
        index = Index._around(shards, edition.header, shards.spec.device, self._settings["timeout"])
        index._memo, index._cancelled = _memos.setdefault(edition.shards, {}), self._given_up
        return index

    def _with(self, timeout: float | None = None, cancelled: threading.Event | None = None) -> Any:
        twin, settings = object.__new__(type(self)), dict(self._settings)
        settings["timeout"] = settings["timeout"] if timeout is None else timeout
        vars(twin).update(vars(self), _settings=settings, _given_up=cancelled or self._given_up)
        return twin

    def _show(self, edition: Edition) -> None:
        """Take on an edition's attributes, for the repr and the like, without holding it."""
        vars(self).update(vars(self._over(edition, edition.shards)), _edition=edition)

    def close(self) -> None:
        """Detach. The index stays published."""
        self._subscription.closed = True
        vars(self)["_closed"] = True

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A pickle or a copy is of the present edition, and follows nothing."""
        on_loop = self._edition.shards.would_block()
        present = self._over(self._edition, self._edition.shards) if on_loop else self._snapshot()
        return present.__reduce_ex__(protocol)

    def __copy__(self) -> Any:
        return copy.copy(self._snapshot())


class _FollowingEstimator(_Following):
    def __getattribute__(self, name: str) -> Any:
        if name == "index_":
            return _handle(Index, self._subscription, self._edition, self._settings)
        if name.endswith("_") and not name.startswith("_") and not self._subscription.closed:
            return getattr(self._snapshot(), name)
        return super().__getattribute__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._settings[name] = vars(self)[name] = value

    def _over(self, edition: Edition, shards: Any) -> Any:
        model, name = edition.header.model, self._subscription.name
        if model is None or model.kind != self._kind.__name__:
            raise ValueError(
                f"{name!r} has been published anew as {model.kind if model else 'Index'}, but this "
                f"handle is a {self._kind.__name__}. Attach again."
            )
        settings = dict(self._settings)
        parameters = {n: settings.pop(n) for n in self._kind._get_param_names() if n in settings}
        snapshot = models.revive(edition.header, super()._over(edition, shards), parameters)
        vars(snapshot).update(settings)
        return snapshot

    def __sklearn_clone__(self) -> Any:
        return self._over(self._edition, self._edition.shards).__sklearn_clone__()

    def __copy__(self) -> Any:
        return _handle(self._kind, self._subscription, self._edition, dict(self._settings))

    def _fit(self, *arguments: Any, **keywords: Any) -> Any:
        """Fitting makes it an ordinary estimator, and leaves what is published alone."""
        plain = self._over(self._edition, self._edition.shards)
        plain._fit(*arguments, **keywords)
        object.__setattr__(self, "__class__", self._kind)
        self.__dict__ = vars(plain)
        return self
