"""Text that several public docstrings share. A line ``{name}`` in one stands for `TEXTS[name]`."""

from __future__ import annotations

import inspect
import re
import textwrap
from typing import TypeVar

T = TypeVar("T")

TEXTS = {
    # Parameters.
    "rows": """
        X : array, frame or Dask collection of shape (n_samples, n_features)
            Finite numbers: a NumPy or CuPy array, a nested list, a tensor with DLPack, a pandas,
            polars, Arrow or cuDF table, one column of embeddings, or a Dask array or frame of
            these. The rows are copied, so `X` may be changed or released afterwards.
            Only the metric nan_euclidean takes missing values. Under euclidean, sqeuclidean,
            cosine, inner_product and manhattan, it may be a sparse matrix or array of SciPy or
            CuPy.""",
    "rows or estimator": """
        {rows}
            A fitted neighbours estimator, mgknn's or scikit-learn's, stands for its rows.""",
    "queries": """
        X : array, frame or Dask collection of shape (n_queries, n_features)
            The queries, in any container that the fitted rows could have come in.""",
    "queries or none": """
        X : array, frame or Dask collection of shape (n_queries, n_features), or None
            The queries, in any container that the fitted rows could have come in. With None,
            each fitted row is a query, and is left out of its own neighbours.""",
    "ids and attributes": """
        ids : array, series or Dask collection of shape (n_samples,), optional
            Your own name for each row: integers or strings, no two alike.
        attributes : frame, Arrow table, dict of columns or list of dicts, optional
            Columns to filter by, with one row for each of `X`: numbers, booleans, text, dates and
            times, lists of those, and nulls. It may be a Dask frame.""",
    "where": """
        where : list of (column, operator, value), list of such lists, or boolean array, optional
            Only rows that pass count. All the conditions of a list must hold, and any one of a list
            of lists. The operators are ``== != < <= > >= in`` and ``not in``, and the column
            ``"id"`` is the ids. A boolean array has one entry for each position.""",
    "call timeout": """
        timeout : float, optional
            Seconds that this call may take, in place of the index's own limit.""",
    "search options": """
        {where}
        return_ids : bool, default=False
            Whether to return the rows' ids too. An index without ids uses its positions.
        {call timeout}""",
    "write errors": """
        ValueError
            If the input is wrong, which changes nothing; if the index is closed or takes no
            writes; or if another writer has opened its folder.
        OSError
            If the folder cannot be written. After this or the next, the write took effect whole
            or not at all.
        {cluster error}""",
    "unused y": """
        y : ignored
            Accepted so that the estimator can be a step of a pipeline.""",
    "sample_weight": """
        sample_weight : array, series or Dask collection of shape (n_queries,), optional
            How much each query counts. By default, all count alike.""",
    "metric names": """
        ``"euclidean"`` (``"l2"``), ``"sqeuclidean"``, ``"cosine"``, ``"manhattan"`` (``"l1"``,
        ``"cityblock"``), ``"chebyshev"`` (``"infinity"``), ``"minkowski"`` (``"p"``),
        ``"correlation"``, ``"hamming"``, ``"canberra"``, ``"braycurtis"``, ``"haversine"``,
        ``"seuclidean"``, ``"mahalanobis"``, or ``"nan_euclidean"``, which takes NaN and nulls; or,
        for the sets of columns that are not zero, ``"jaccard"`` (``"tanimoto"``), ``"dice"``,
        ``"rogerstanimoto"``, ``"russellrao"``, ``"sokalsneath"`` or ``"yule"``. The first three,
        correlation, seuclidean and minkowski with p = 2 are by far the fastest on a GPU.""",
    "p": """
        p : float, default=2
            The power of the minkowski metric: 1 is manhattan, 2 euclidean and infinity
            chebyshev. No other metric reads it.""",
    "metric": """
        metric : str, callable or DistanceMetric, default="minkowski"
            {metric names}
            A callable maps two rows to their distance. It is called for every pair on the CPU, as
            a ``DistanceMetric`` is, and neither can be saved. With ``"precomputed"``, `X` holds
            each query's distances from the fitted rows, and is square in a fit. It may be a SciPy
            sparse matrix, of which only the stored entries count.
        {p}
        {metric_params}
            A callable gets them as keyword arguments.""",
    "metric_params": """
        metric_params : dict, optional
            For minkowski, ``"w"``, one weight a feature, and ``"p"``, which replaces `p`. For
            seuclidean, the variances ``"V"``. For mahalanobis, the covariance matrix ``"V"`` or
            its inverse ``"VI"``.""",
    "client": """
        client : distributed.Client or scheduler address, optional
            The cluster whose workers hold and search the rows. By default, the current client
            if `X` is a Dask collection and there is one; else all runs in this process.""",
    "current client": """
        client : distributed.Client or scheduler address, optional
            The cluster to ask. By default, that of the current client.""",
    "device, replicas and timeout": """
        device : {"auto", "gpu", "cpu"}, default="auto"
            What searches, decided on each worker. ``"auto"`` takes the GPU if there is one that
            works, and ``"gpu"`` is an error where there is none.
        replicas : int, default=2
            Copies of each shard of the rows on a cluster, at most one a worker. With two or
            more, no row is lost with a worker.
        timeout : float, optional
            Seconds that one call, or one block of a lazy result, may take. A worker that stalls
            or dies is noticed without it.""",
    "estimator parameters": """
        {metric}
        algorithm : {"auto", "ball_tree", "kd_tree", "brute"}, default="auto"
            Accepted as in scikit-learn. It cannot change an exact answer, and has no effect.
        leaf_size : int, default=30
            Has no effect either.
        n_jobs : int, optional
            Has no effect. On the CPU, a search uses as many threads as BLAS is allowed.
        {client}
        {device, replicas and timeout}""",
    "graph data": """
        X : array, frame or Dask collection of shape (n_samples, n_features), or an estimator
            The rows, or an estimator of mgknn's that was fitted on them. The metric's arguments
            must then agree with its own, and so must any that are given on where to run.""",
    "graph parameters": """
        {mode}
        {metric}
        include_self : bool or "auto", default=False
            Whether a row is among its own neighbours. With ``"auto"``, only in connectivity mode.
        n_jobs : int, optional
            Accepted as in scikit-learn, and has no effect.
        {client}
        {device, replicas and timeout}""",
    "weights": """
        weights : {"uniform", "distance"} or callable, default="uniform"
            How much each neighbour counts: all alike, or by the inverse of its distance, in
            which case any at distance zero take all the weight. A callable maps distances to
            weights of the same shape. It gets batches of queries, perhaps on workers, so it
            must treat each query alone.""",
    "radius weights": """
        {weights}
            Its argument is an object array with one array of distances a query.""",
    "radius": """
        radius : float, default=1.0
            How far a neighbour may be, unless a call says otherwise. The boundary counts.""",
    "mode": """
        mode : {"connectivity", "distance"}, default="connectivity"
            Whether an edge holds 1 or its distance.""",
    "return_distance": """
        return_distance : bool, default=True
            If false, only the positions are returned.""",
    "path": """
        path : path or fsspec URL
            A new or empty folder, or a saved index, which stays whole until this one is. On a
            cluster the workers write, so they must all see the folder under this path.""",
    "name": """
        name : str
            Printable and not blank. Whatever had the name is replaced in one step, and calls
            under way finish on the old index.""",
    "cuml parameters": """
        client : distributed.Client or scheduler address, optional
            The cluster to run on. By default the current client, or this process if there is none.
        n_neighbors : int, default=5
            How many neighbours a query gets: any number up to that of the fitted rows.
        batch_size : int, default=2000000
            Accepted as in cuML. It cannot change an exact answer, and has no effect.
        streams_per_handle, verbose, algorithm
            Have no effect either. An approximate `algorithm` makes `fit` raise ``ValueError``.
        {metric}
        {device, replicas and timeout}""",
    "convert_dtype": """
        convert_dtype : bool, default=True
            Has no effect: queries of any numeric type are taken as they are.""",
    # Attributes.
    "n_cols": """
        n_cols : int
            The width of the fitted rows.""",
    "fitted rows": """
        index_ : Index
            The fitted rows. Its ``status()`` says where they are.
        n_samples_fit_ : int
            The number of fitted rows.
        n_features_in_ : int
            Their width.
        feature_names_in_ : ndarray of str, of shape (n_features_in_,)
            The column names, only if `X` had names that are all strings.""",
    "fitted attributes": """
        {fitted rows}
        effective_metric_ : str, callable or DistanceMetric
            `metric`, or the name that minkowski has for this `p`, such as ``"euclidean"``.
        effective_metric_params_ : dict
            ``"p"`` and ``"w"`` if the effective metric is minkowski; else `metric_params`.""",
    "classifier attributes": """
        classes_ : ndarray of shape (n_classes,), or a list with one for each output
            The labels, sorted.
        outputs_2d_ : bool
            Whether `y` had several outputs.""",
    # Returns.
    "self": """
        self
            The fitted estimator. A fit that fails changes nothing.""",
    "result kind": """
        NumPy for queries on the host, CuPy for queries on the GPU, and a lazy Dask array,
        partitioned like the queries, for a Dask collection.""",
    "nearest": """
        distances : float64 array of shape (n_queries, k)
            Each query's distances, nearest first. Ties go to the earlier row.
        positions : int64 array of shape (n_queries, k)
            Which fitted rows they are, counted from 0. Both arrays are
            {result kind}
            With no queries, the fitted input decides.""",
    "within": """
        distances : object array of shape (n_queries,)
            For each query a float64 array, nearest first. Ties go to the earlier row.
        positions : object array of shape (n_queries,)
            For each query an int64 array of fitted rows, counted from 0. The entries of both
            are on the GPU if `X` is. For a Dask collection both are lazy.""",
    "graph": """
        graph : SciPy CSR matrix of shape (n_queries, n_samples_fit)
            Each row has its query's neighbours in order of distance, and keeps distances of
            zero. For Dask queries it is a lazy Dask array of such matrices.""",
    # Raises.
    "cluster error": """
        ClusterError
            If the cluster cannot answer; its subclass `DeadlineError` if the timeout passes.""",
    "fit errors": """
        ValueError
            If a parameter is invalid, or the input is empty, ragged or of unequal lengths, or
            has a missing or infinite value, or text in `X`. The message says where. Also if `X`
            is sparse, and the metric takes only dense rows.
        TypeError
            If `X` is not an array, a frame or a list of rows, or `y` is sparse.
        {cluster error}""",
    "query errors": """
        ValueError
            If the queries are not finite numbers in the fitted columns, there are fewer rows
            than neighbours asked for, the result cannot fit in the free memory, or the index is
            not fitted or is closed. A lazy result raises some of these when it is computed.
        {cluster error}""",
    "radius errors": """
        ValueError
            If the radius is NaN or a negative distance, the queries are not finite numbers in
            the fitted columns, the index is not fitted or is closed, or the neighbours pass the
            setting ``mgknn.result-size`` or a third of the free memory.
        {cluster error}""",
    "save errors": """
        FileExistsError
            If `path` is a file, or a folder that holds other files.
        OSError
            If the folder cannot be written.
        {cluster error}""",
    # Notes.
    "exactness": """
        The neighbours are those of an exhaustive float64 search, ordered by (distance,
        position). On one kind of device the answer is the same, bit for bit, for any
        partitioning and any number of workers.""",
    "estimator notes": """
        {exactness}

        `close`, or leaving a ``with`` block, frees the fitted rows. A pickle holds them, and
        loads with no cluster. Clones share the `client`.""",
}


def filled(documented: T) -> T:
    """A decorator that puts the shared texts into a class's or a function's docstring."""
    if documented.__doc__:
        documented.__doc__ = _expanded(documented.__doc__)
    return documented


def _expanded(text: str) -> str:
    def shared(line: re.Match[str]) -> str:
        return textwrap.indent(_expanded(inspect.cleandoc(TEXTS[line[2]])), line[1])

    return re.sub(r"^( *)\{([a-z_, ]+)\}$", shared, text, flags=re.MULTILINE)
