# One host. From this folder:
#   ./cluster.sh certificates
#   OWNER=$(id -u) INDEX=/data/products.index NAME=products docker compose up --build
# For the HTTP service too, on port 6333, also set MGKNN_API_KEY and COMPOSE_PROFILES=http.
name: mgknn

x-common: &common
  image: mgknn
  pull_policy: never
  # Compose mounts a secret with its owner and mode, and only the owner can read these.
  user: ${OWNER:?set OWNER to the user id that owns ./tls, which should not be root}
  init: true
  restart: unless-stopped
  stop_grace_period: 1m
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  volumes:
    - type: bind
      source: ${INDEX:?set INDEX to the folder of a saved index}
      target: /index
      read_only: true
    - type: volume
      target: /tmp
    - type: volume
      source: collections
      target: /collections

services:
  scheduler:
    <<: *common
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      args:
        EXTRAS: ${EXTRAS-cuda12}
    command: [scheduler, --tls, /run/secrets, --host, 0.0.0.0, --serve, "${NAME:-index}=/index"]
    secrets: [scheduler.yaml]
    # Only the TLS port. Set LISTEN to one of the host's addresses to let other machines in.
    ports: ["${LISTEN:-127.0.0.1}:8786:8786"]
    healthcheck:
      test:
        - CMD
        - env
        - DASK_CONFIG=/run/secrets/scheduler.yaml
        - mgknn
        - status
        - --scheduler=tls://127.0.0.1:8786
      interval: 30s
      timeout: 20s
      start_period: 5m

  # One container, in which dask-cuda starts a worker for each GPU.
  workers:
    <<: *common
    command: [workers, "tls://scheduler:8786", --tls, /run/secrets]
    secrets: [worker.yaml]
    depends_on: [scheduler]
    # Workers that cannot use a GPU fail, instead of serving from the CPU.
    environment:
      DASK_MGKNN__REQUIRE_GPU: "true"
    shm_size: 1gb
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

  http:
    <<: *common
    profiles: [http]
    command:
      - http
      - tls://scheduler:8786
      - --tls
      - /run/secrets
      - --http
      - /collections
      - --host
      - 0.0.0.0
      - --http-processes
      - ${HTTP_PROCESSES:-4}
    secrets: [client.yaml]
    depends_on: [scheduler, workers]
    # Longer than a request may take.
    stop_grace_period: 70s
    # It does not start without one of these.
    environment: [MGKNN_API_KEY, MGKNN_READ_ONLY_API_KEY]
    # This has no TLS. Before you set HTTP_LISTEN, mount a certificate and add --https.
    ports: ["${HTTP_LISTEN:-127.0.0.1}:6333:6333"]
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - from urllib.request import urlopen; urlopen("http://127.0.0.1:6333/readyz")
      interval: 10s
      start_period: 5m

volumes:
  collections:

secrets:
  client.yaml:
    file: tls/client.yaml
  scheduler.yaml:
    file: tls/scheduler.yaml
  worker.yaml:
    file: tls/worker.yaml
