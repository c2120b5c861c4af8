"""Saving and publishing an estimator, which is its index, its class's name and its parameters."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from sklearn.utils.validation import check_is_fitted

from mgknn.deadline import Deadline
from mgknn.docstrings import filled
from mgknn.index import Index
from mgknn.index.models import PLACE
from mgknn.storage import values
from mgknn.storage.contents import Header, Model


class SavingEstimator:
    index_: Index
    timeout: float | None
    get_params: Callable[..., dict[str, Any]]

    @filled
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted estimator to a folder, which `mgknn.load` opens on any cluster or none.

        Parameters
        ----------
        {path}

        Raises
        ------
        ValueError
            If it is not fitted, or is closed.
        TypeError
            If only a pickle could hold it: for a subclass of yours, or a callable `weights` or
            `metric`.
        {save errors}

        See Also
        --------
        mgknn.load : Open the folder.
        publish : Share the estimator on its cluster instead.

        Notes
        -----
        `client`, `device`, `replicas` and `timeout` are not saved; whoever loads it gives them.

        Examples
        --------
        >>> import mgknn, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     mgknn.KNeighborsClassifier(1).fit([[0], [1]], [5, 7]).save(folder)
        ...     mgknn.load(folder).predict([[0.9]])
        array([7])
        """
        header = self._header()
        self.index_._save(path, header, Deadline(self.timeout))

    @filled
    def publish(self, name: str) -> None:
        """Keep the fitted estimator on its cluster under `name`, for any client to `mgknn.attach`.

        It then outlives this object and this client, until `mgknn.unpublish`.

        Parameters
        ----------
        {name}

        Raises
        ------
        ValueError
            If it is in this process rather than on a cluster, or the name is invalid.
        TypeError
            If only a pickle could hold it: for a subclass of yours, or a callable `weights` or
            `metric`.
        {cluster error}

        See Also
        --------
        mgknn.attach : Use it from any client.
        save : Write it to a folder, which outlasts the cluster.

        Examples
        --------
        >>> import mgknn
        >>> client = mgknn.local_cluster(2)  # doctest: +SKIP
        >>> mgknn.KNeighborsClassifier(1, client=client).fit([[0], [1]], [5, 7]).publish("knn")
        >>> mgknn.attach("knn", client=client).predict([[0.9]])
        array([7])
        >>> mgknn.unpublish("knn", client=client)
        """
        header = self._header()
        self.index_._publish(name, header, Deadline(self.timeout))

    def _saved_parameters(self) -> dict[str, Any]:
        parameters = self.get_params(deep=False)
        if given := parameters.get("metric_params"):  # Such as a frame's variances.
            plain = {n: v.to_numpy() if hasattr(v, "to_numpy") else v for n, v in given.items()}
            return {**parameters, "metric_params": plain}
        return dict(parameters)

    def _header(self) -> Header:
        check_is_fitted(self, "index_")
        self.index_._metric.check_savable()
        kind = type(self)
        if not kind.__module__.startswith("mgknn.estimators."):
            raise TypeError(
                f"{kind.__module__}.{kind.__name__} cannot be saved or published, as only a pickle "
                "could hold a class that is not one of mgknn's own. Its index_ can be."
            )
        parameters: dict[str, Any] = {}
        for name, value in self._saved_parameters().items():
            try:
                parameters |= {} if name in PLACE else {name: values.encode(value)}
            except TypeError as error:
                raise TypeError(
                    f"The parameter {name} cannot be saved or published: {error}. Change it with "
                    "set_params first, and change it back after loading."
                ) from None
        header = replace(self.index_._header(), model=Model(kind.__name__, parameters))
        names = getattr(self, "feature_names_in_", None)
        return header if names is None else replace(header, feature_names=tuple(map(str, names)))

    def _repr_mimebundle_(self, **keywords: Any) -> dict[str, Any]:
        """scikit-learn's diagram, and below it the index."""
        bundle: dict[str, Any] = super()._repr_mimebundle_(**keywords)  # type: ignore[misc]
        if "text/html" in bundle and hasattr(self, "index_"):
            bundle["text/html"] += self.index_._repr_html_()
        return bundle
