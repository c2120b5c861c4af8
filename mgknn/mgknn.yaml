# Defaults of mgknn's settings. Change them as any Dask setting: with dask.config.set, in a YAML
# file under ~/.config/dask, or as environment variables such as DASK_MGKNN__STALL_TIMEOUT=20s.
mgknn:
  # GPU memory that one search may use beside the index. Read by the process that searches.
  scratch: 1GiB

  # Whether device="auto" is an error where no GPU can be used, instead of meaning the CPU. Read by
  # the process that searches.
  require-gpu: false

  # How workers exchange queries and partial results: dask (the cluster's own comms), nccl, or
  # auto, which takes NCCL where it should win. Read by the caller.
  exchange: auto

  # Whether auto may run NCCL between hosts. Read by each worker.
  trusted-fabric: false

  # Whether UCX and NCCL, which bypass TLS, may be used on a cluster that requires encryption.
  # Read by each process that would use them.
  allow-unencrypted: false

  # Most bytes of rows in one shard. Read by the client at fit.
  shard-size: 512MiB

  # Most bytes of cached copies on one worker's device. They let few workers answer a batch alone.
  # null lets them take what is free, and 0 turns them off. Read by the scheduler.
  cache-size: null

  # Most bytes in one radius search's result; a larger one is refused. Read by the caller.
  result-size: 4GiB

  # Whether a long fit or search shows a progress bar in a terminal or a notebook.
  progress: true

  # A worker that is silent, or makes no progress, for this long is routed around.
  stall-timeout: 10s

  # How long a call waits for a missing worker, shard or scheduler before it raises.
  recovery-timeout: 60s

  # How long a stalled worker is spared when the cause may be someone else's task, a first
  # compilation or a starved machine. Cached copies go once they have been unused for as long.
  busy-timeout: 5 minutes

  # Whether a stuck worker is killed, so that its nanny replaces it. Set to false on the
  # scheduler, or on any client with a live index, and stuck workers are only routed around.
  kill: true

  # Most kills under one nanny within busy-timeout. Read by the scheduler.
  kill-limit: 5

  # Saved indexes that the scheduler loads and publishes when it starts, as {name: path}, or as
  # {name: {path: path, writable: true}} for one that takes writes.
  serve: {}
