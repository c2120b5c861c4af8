"""The errors that a call can end with, besides ``ValueError`` and ``TypeError`` for bad input."""


class ClusterError(RuntimeError):
    """The cluster could not answer. The message says where it failed and what to do."""


class DeadlineError(ClusterError):
    """The call's ``timeout`` passed."""


class DataLostError(ClusterError):
    """Every copy of some rows is gone."""


class WorkerCrashError(ClusterError):
    """A query crashed or froze a worker on each of its attempts."""


class Refusal(ValueError):
    """A request that would be wrong on any worker, so it is not retried. Users see a ValueError."""


CLOSED = "The index has been closed. Fit or build it again."
