# An image that serves /models on CPUs. docs/deploying.md shows how to build and run it.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS torch
# PyTorch's index of CPU builds. The usual build for Linux brings several GB of CUDA libraries.
ARG TORCH_INDEX
ENV PATH=/opt/jitney/bin:$PATH PIP_NO_CACHE_DIR=1
RUN python3 -m venv /opt/jitney \
    && pip install --index-url "${TORCH_INDEX:?pass --build-arg TORCH_INDEX=URL}" torch==2.13.0

FROM torch AS wheel
RUN apt-get update && apt-get install -y --no-install-recommends g++ \
    && pip install scikit-build-core cmake ninja cmeel-boost cmeel-zlib
COPY . /source
RUN pip wheel --no-deps --no-build-isolation --wheel-dir /wheels /source

FROM torch
RUN apt-get update && apt-get install -y --no-install-recommends libnghttp2-14 && rm -r /var/lib/apt/lists
RUN --mount=from=wheel,source=/wheels,target=/wheels pip install "$(ls /wheels/*.whl)[cpu]"
ENV JITNEY_HOST=0.0.0.0 JITNEY_LOG_FORMAT=json
USER 10001
EXPOSE 8000
ENTRYPOINT ["jitney"]
CMD ["serve", "/models"]
