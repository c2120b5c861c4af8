# Dask's settings for a cluster that serves mgknn. cluster.sh applies them.
logging:
  mgknn: info

distributed:
  comm:
    # Whoever reaches a scheduler or a worker can run code on it.
    require-encryption: true

  scheduler:
    # The HTTP server has no authentication, so it shows no logs or tasks and has no proxy.
    http:
      routes:
        - distributed.http.scheduler.prometheus
        - distributed.http.health

  worker:
    http:
      routes:
        - distributed.http.worker.prometheus
        - distributed.http.health
    memory:
      # Dask cannot spill shards, so a worker that paused for their sake would never resume.
      pause: false
    # The sampling profiler only feeds the dashboard.
    profile:
      enabled: false
