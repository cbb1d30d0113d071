# One image for workers, the reconciler and Flower. docs/how-to/deploy-with-compose.md shows how to add your steps to it.
FROM python:3.11-slim AS build
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY shared shared
COPY orchestrator orchestrator
COPY workers workers
RUN pip install --no-cache-dir --prefix /install '.[postgres,s3,otel]'

FROM python:3.11-slim
# tini reaps what a killed step leaves behind, and passes SIGTERM on so that workers drain.
RUN apt-get update \
    && apt-get install -y --no-install-recommends tini \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 10001 chordal \
    && useradd --uid 10001 --gid 10001 --create-home --no-log-init chordal \
    && install -d -o chordal -g chordal -m 0700 /app /var/lib/chordal/store /var/lib/chordal/witness
COPY --from=build /install /usr/local
COPY --chown=10001:10001 examples /app/examples
USER 10001:10001
WORKDIR /app
ENV PYTHONUNBUFFERED=1 CHORDAL_WITNESS=/var/lib/chordal/witness
ENTRYPOINT ["tini", "--"]
CMD ["chordal", "--help"]
