# One image for all four services. From the repository's root:
#   docker build --file deploy/Dockerfile --tag pilothouse .
ARG READER=google/flan-t5-large
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
ENV UV_PROJECT_ENVIRONMENT=/app/venv UV_PYTHON_DOWNLOADS=never UV_LINK_MODE=copy UV_COMPILE_BYTECODE=1
WORKDIR /src
RUN python3 -m venv /src/uv && /src/uv/bin/pip install --quiet --no-cache-dir uv==0.13.15
COPY pyproject.toml uv.lock ./
RUN /src/uv/bin/uv sync --frozen --no-dev --no-install-project
COPY README.md ./
COPY pilothouse pilothouse
COPY services services
RUN /src/uv/bin/uv sync --frozen --no-dev --no-editable --reinstall-package pilothouse

# The judge looks in this cache before it asks the hub. An empty ENCODER leaves it out.
ARG ENCODER=Xenova/all-MiniLM-L6-v2
ENV HF_HOME=/app/encoders
RUN if [ -n "$ENCODER" ]; then /app/venv/bin/python -I -c \
      'import pathlib, sys; from pilothouse_judge.engines.local.files import find_encoder; find_encoder(sys.argv[1], pathlib.Path("/app"))' \
      "$ENCODER"; fi
# Only the converted weights are kept.
ARG READER
RUN if [ "$READER" != false ]; then /app/venv/bin/python -I -c \
      'import pathlib, sys; from pilothouse_judge.engines.local.reader.files import fetch_reader; fetch_reader(sys.argv[1], pathlib.Path("/app")).config.with_name("model.safetensors").resolve().unlink()' \
      "$READER"; fi \
    && chmod -R a+rX /app

FROM ${BASE}
# tini reaps the processes that tools leave behind.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends bubblewrap tini \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 10001 pilothouse \
    && useradd --uid 10001 --gid 10001 --home-dir /tmp --no-create-home pilothouse \
    && install -d -o 10001 -g 10001 /data /workspace
COPY --from=build /app /app
ARG READER
ENV PATH=/app/venv/bin:$PATH HF_HOME=/app/encoders PILOTHOUSE_READER=$READER HOME=/tmp PYTHONUNBUFFERED=1
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
WORKDIR /data
EXPOSE 7400 7480
ENTRYPOINT ["tini", "--", "pilothouse"]
CMD ["up", "--host", "0.0.0.0", "--data-dir", "/data", "--workspace", "/workspace"]
