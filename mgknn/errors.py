"""The errors that a call can end with, besides ``ValueError`` and ``TypeError`` for bad input."""


class ClusterError(RuntimeError):
    """The cluster could not answer. The message says where it failed and what to do.

    A call gives the whole right answer or raises; it never answers from only some of the rows.
    By the time this is raised, other copies have been tried and lost workers waited for. Bad
    input raises ``ValueError`` or ``TypeError`` instead.

    See Also
    --------
    DeadlineError, DataLostError, WorkerCrashError : Its subclasses.
    Index.status : The state of the shards and the workers.

    Examples
    --------
    >>> import mgknn
    >>> index = mgknn.Index.build([[0], [5]])
    >>> try:
    ...     distances, positions = index.search([[4]], k=1)
    ... except mgknn.ClusterError as error:
    ...     print(f"Try again later: {error}")
    """


class DeadlineError(ClusterError):
    """The call's ``timeout`` passed.

    It is raised in this process as on a cluster. An index whose search timed out can be used again.

    See Also
    --------
    ClusterError : Its base class.

    Examples
    --------
    >>> import mgknn
    >>> try:
    ...     mgknn.Index.build([[0], [5]], timeout=1e-9)
    ... except mgknn.DeadlineError:
    ...     print("Too slow")
    Too slow
    """


class DataLostError(ClusterError):
    """Every copy of some rows is gone.

    Fit or build the index again. More ``replicas`` make this rarer, and an index from `mgknn.load`
    reads lost rows from its folder again.

    See Also
    --------
    ClusterError : Its base class.

    Examples
    --------
    >>> import mgknn
    >>> index = mgknn.Index.build([[0], [5]])
    >>> try:
    ...     distances, positions = index.search([[4]], k=1)
    ... except mgknn.DataLostError:
    ...     index = mgknn.Index.build([[0], [5]], replicas=3)
    """


class WorkerCrashError(ClusterError):
    """A query crashed or froze a worker on each of its attempts.

    It is given up so that it cannot bring down one worker after another. Asking again is likely
    to do the same; the workers' logs may say why.

    See Also
    --------
    ClusterError : Its base class.

    Examples
    --------
    >>> import mgknn
    >>> index = mgknn.Index.build([[0], [5]])
    >>> try:
    ...     distances, positions = index.search([[4]], k=1)
    ... except mgknn.WorkerCrashError as error:
    ...     print(f"Set these queries aside: {error}")
    """


class Refusal(ValueError):
    """A request that would be wrong on any worker, so it is not retried. Users see a ValueError."""


CLOSED = "The index has been closed. Fit or build it again."
#: Why an index takes no writes.
OF_ESTIMATOR = "An estimator's index takes no writes. Fit it again, or use Index.build."
READ_ONLY = (
    "This index was opened for reading, and takes no writes. Open its folder with "
    "mgknn.load(path, writable=True), or serve it with mgknn serve --writable."
)
