# Three targets: cpu (also for routers), cuda and vllm. From the repository's root:
#   docker build -f deploy/Dockerfile --target cuda -t REPOSITORY:0.1.0-cuda .
ARG PYTHON_VERSION=3.11
ARG VLLM_VERSION=v0.36.0

FROM python:${PYTHON_VERSION}-slim AS base
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore
RUN useradd --uid 10001 --user-group --create-home kvtier

# The lock has the development tools too, so it only constrains what the package needs.
FROM base AS wheel
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheel /source \
    && cp /source/requirements/lock.txt /wheel/ \
    && python -c 'import tomllib; print(*tomllib.load(open("/source/pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' \
    > /wheel/dependencies.txt

# A worker compiles C when it starts: its kernels on CPU, and Triton's launcher on CUDA.
FROM base AS compiler
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -r /var/lib/apt/lists/*

FROM compiler AS cpu
ARG TORCH_CPU_INDEX=https://download.pytorch.org/whl/cpu
COPY --from=wheel /wheel/*.txt /opt/kvtier/
RUN pip install --no-deps --index-url "$TORCH_CPU_INDEX" --constraint /opt/kvtier/lock.txt torch \
    && pip install --constraint /opt/kvtier/lock.txt --requirement /opt/kvtier/dependencies.txt
COPY --from=wheel /wheel/*.whl /opt/kvtier/
RUN pip install --no-deps /opt/kvtier/*.whl && pip check && kvtier --version
USER 10001:10001
ENTRYPOINT ["kvtier"]

FROM vllm/vllm-openai:${VLLM_VERSION} AS vllm
USER root
COPY --from=wheel /wheel/*.whl /opt/kvtier/
# Not the lock: vLLM's versions of torch and the rest stay wherever they satisfy our ranges.
RUN uv pip install --python "$(command -v python3)" --break-system-packages --no-cache --compile-bytecode /opt/kvtier/*.whl \
    && useradd --uid 10001 --user-group --create-home kvtier
ENV HOME=/home/kvtier
USER 10001:10001
# As this user, so that a base image whose Python only root can read fails here.
RUN kvtier --version
ENTRYPOINT ["kvtier"]

# The last, so the default. Torch's wheel brings the CUDA libraries, and the container runtime mounts the driver.
FROM compiler AS cuda
COPY --from=wheel /wheel/*.txt /opt/kvtier/
RUN pip install --constraint /opt/kvtier/lock.txt --requirement /opt/kvtier/dependencies.txt
COPY --from=wheel /wheel/*.whl /opt/kvtier/
RUN pip install --no-deps /opt/kvtier/*.whl && kvtier --version
# GKE mounts the driver at this path.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001:10001
ENTRYPOINT ["kvtier"]
