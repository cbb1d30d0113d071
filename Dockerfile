# One image for workers, the reconciler and Flower. docs/how-to/deploy-with-compose.md shows how to add your steps to it.
FROM python:3.11.14-slim-trixie AS build
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY shared shared
COPY orchestrator orchestrator
COPY workers workers
RUN pip install --no-cache-dir --prefix /install '.[postgres,s3,otel]'

FROM python:3.11.14-slim-trixie
# tini reaps what a killed step leaves behind, and passes SIGTERM on so that workers drain.
RUN apt-get update \
    && apt-get install -y --no-install-recommends tini \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 10001 chordal \
    && useradd --uid 10001 --gid 10001 --create-home --no-log-init chordal \
    && install -d -o chordal -g chordal -m 0700 /app /data /var/lib/chordal/store /var/lib/chordal/witness
COPY --from=build /install /usr/local
# `chordal restore` reads a backup with it, so keep it as new as the fleet's Redis.
COPY --from=redis:8.8.0-trixie /usr/local/bin/redis-server /usr/local/bin/
COPY --chown=10001:10001 examples /app/examples
USER 10001:10001
WORKDIR /app
ENV PYTHONUNBUFFERED=1 CHORDAL_WITNESS=/var/lib/chordal/witness
ENTRYPOINT ["tini", "--"]
CMD ["chordal", "--help"]
