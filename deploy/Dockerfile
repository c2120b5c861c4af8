# From the repository's root:  docker build -f deploy/Dockerfile -t mgknn .
# CUDA's libraries come as wheels, and the NVIDIA container toolkit supplies the driver.
FROM python:3.12-slim AS build
# Comma-separated extras, such as cuda13 or cuda12,nccl12. Empty gives an image for CPUs.
# CUDA 13 does not run on Volta or older GPUs.
ARG EXTRAS=cuda12
COPY pyproject.toml README.md LICENSE /source/
COPY mgknn /source/mgknn
RUN python -m venv /opt/venv \
    && /opt/venv/bin/pip install --no-cache-dir "/source[http${EXTRAS:+,$EXTRAS}]"

FROM python:3.12-slim
COPY --from=build /opt/venv /opt/venv
COPY deploy/cluster.sh deploy/dask.yaml deploy/trusted-fabric.yaml /opt/mgknn/
# A new volume takes this folder's mode, so any user can keep collections in it.
RUN useradd --uid 10001 --no-create-home mgknn && mkdir -m 1777 /collections
USER 10001
# Shards' working copies and compiled kernels go under /tmp, so the rest can be read-only.
ENV PATH=/opt/venv/bin:$PATH \
    HOME=/tmp \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
WORKDIR /tmp
ENTRYPOINT ["/opt/mgknn/cluster.sh"]
CMD ["--help"]
