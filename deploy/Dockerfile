# From the repository's root:
#   docker build -f deploy/Dockerfile -t covey:0.2.0 .
# APP is the folder with your fleet.toml and agents, and its requirements.txt if it has one.
FROM python:3.11-slim-bookworm AS build
ARG APP=deploy/app
ARG EXTRAS=gateway,otel
COPY . /source
WORKDIR /source
RUN python -m venv /opt/covey \
    && /opt/covey/bin/pip install --no-cache-dir ".[${EXTRAS}]" \
    && if [ -f "${APP}/requirements.txt" ]; then \
        /opt/covey/bin/pip install --no-cache-dir -r "${APP}/requirements.txt"; \
    fi

FROM python:3.11-slim-bookworm
ARG APP=deploy/app
RUN useradd --uid 10001 --create-home covey
COPY --from=build /opt/covey /opt/covey
COPY ${APP} /app
ENV PATH=/opt/covey/bin:$PATH \
    COVEY_METRICS=0.0.0.0:9464 \
    COVEY_LOG_FORMAT=json \
    COVEY_NO_DOWNLOAD=1
USER 10001
WORKDIR /app
EXPOSE 8420 9464
HEALTHCHECK --interval=10s --timeout=10s --start-period=60s \
    CMD ["python", "-c", "from urllib.request import urlopen; urlopen('http://127.0.0.1:9464/readyz')"]
ENTRYPOINT ["covey"]
CMD ["up", "/app/fleet.toml"]
