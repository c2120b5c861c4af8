"""LocalOutlierFactor against scikit-learn's."""

import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from sklearn import neighbors

import mgknn
from tests.support import chunked

RNG = np.random.default_rng(0)
X, Q = RNG.standard_t(3, (120, 4)), RNG.standard_t(2, (30, 4))


@pytest.mark.parametrize(("lazy", "contamination"), [(False, "auto"), (True, 0.1)])
def test_it_agrees_with_scikit_learn(either, lazy, contamination):
    parameters = {"n_neighbors": 7, "contamination": contamination, "p": 1}
    ours = mgknn.LocalOutlierFactor(**parameters, **either.options)
    theirs = neighbors.LocalOutlierFactor(**parameters)
    labels = ours.fit_predict(chunked(X, (50, 0, 70)) if lazy else X)
    np.testing.assert_array_equal(labels, theirs.fit_predict(X), strict=True)
    np.testing.assert_allclose(ours.negative_outlier_factor_, theirs.negative_outlier_factor_)
    assert (ours.offset_, ours.n_neighbors_) == (pytest.approx(theirs.offset_), 7)
    assert not hasattr(ours, "predict")
    ours.novelty = theirs.novelty = True
    np.testing.assert_array_equal(ours.predict(), labels)
    for method in "predict", "decision_function", "score_samples":
        (found,) = either.get(getattr(ours, method)(chunked(Q, (11, 19)) if lazy else Q))
        np.testing.assert_allclose(found, getattr(theirs, method)(Q), rtol=1e-12, strict=True)


def test_it_is_kept_as_it_was_fitted(shared_cluster, tmp_path):
    frame, queries = (pd.DataFrame(rows, columns=[*"abcd"]) for rows in (X, Q))
    model = mgknn.LocalOutlierFactor(contamination=0.2, novelty=True, client=shared_cluster(2))
    model.fit(dd.from_pandas(frame, 3)).set_params(n_neighbors=3, contamination=0.4)
    model.save(tmp_path)
    model.publish("outliers")
    attached = mgknn.attach("outliers", client=shared_cluster(2))
    for twin in mgknn.load(tmp_path), pickle.loads(pickle.dumps(model)), attached:
        np.testing.assert_array_equal(twin.negative_outlier_factor_, model.negative_outlier_factor_)
        np.testing.assert_allclose(
            twin.decision_function(queries), model.decision_function(queries), atol=1e-12
        )
        assert twin.feature_names_in_.tolist() == [*"abcd"]
    mgknn.unpublish("outliers", client=shared_cluster(2))


def test_few_rows_and_identical_rows():
    with pytest.warns(UserWarning, match="only 5 rows, so 4 neighbours"):
        model = mgknn.LocalOutlierFactor().fit(X[:5])
    with pytest.raises(ValueError, match="only 1 sample"):
        model.fit(X[:1])
    assert model.n_neighbors_ == 4
    with pytest.warns(UserWarning, match="duplicates"):
        mgknn.LocalOutlierFactor(2).fit([[0], [0], [0], [1]])
