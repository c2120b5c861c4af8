"""Every use of what Dask does not document, and every patch to it, each with its reason.

`support` says which releases they are known to work on. The patches to UCXX and Tornado, which
are no part of Dask, are in ``transports``.
"""

from mgknn.cluster.protocol.dask_internals import support

try:
    from mgknn.cluster.protocol.dask_internals.comms import (
        NO_REPLY,
        add_handlers,
        add_scheduler_plugin,
        add_stream_handler,
        connection,
        end_heartbeats,
        is_wrapped,
        run_remotely,
        send_on_stream,
        unwrap,
        wrap,
    )
    from mgknn.cluster.protocol.dask_internals.nodes import (
        BoundedClient,
        add_plugin,
        event_loop,
        inherited,
        is_being_scraped,
        is_idle,
        is_paused,
        is_running,
        leave_room_for_tasks,
        on_loop_of,
        on_loop_of_cluster,
        running_tasks,
        scheduler_address,
        work_directory,
    )
    from mgknn.cluster.protocol.dask_internals.patches import (
        forget_dead_workers,
        keep_workers,
        spare_restarting_workers,
        surround_retirement,
        surround_users_calls,
    )
    from mgknn.cluster.protocol.dask_internals.sending import send
    from mgknn.cluster.protocol.dask_internals.tasks import awaited_keys, cancel, keys_held_up
except (ImportError, AttributeError):
    support.check()  # It has the clearer error, if Dask is the cause.
    raise

__all__ = [
    "NO_REPLY",
    "BoundedClient",
    "add_handlers",
    "add_plugin",
    "add_scheduler_plugin",
    "add_stream_handler",
    "awaited_keys",
    "cancel",
    "connection",
    "end_heartbeats",
    "event_loop",
    "forget_dead_workers",
    "inherited",
    "is_being_scraped",
    "is_idle",
    "is_paused",
    "is_running",
    "is_wrapped",
    "keep_workers",
    "keys_held_up",
    "leave_room_for_tasks",
    "on_loop_of",
    "on_loop_of_cluster",
    "run_remotely",
    "running_tasks",
    "scheduler_address",
    "send",
    "send_on_stream",
    "spare_restarting_workers",
    "support",
    "surround_retirement",
    "surround_users_calls",
    "unwrap",
    "work_directory",
    "wrap",
]
