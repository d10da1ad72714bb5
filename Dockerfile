FROM python:3.14-slim AS build
WORKDIR /source
COPY . .
# Kafka's jars are fetched now, so that `up` and `demo` work in a container with no network.
ENV CARPOOL_CACHE_DIR=/opt/carpool/cache
RUN python -m venv /opt/carpool \
    && /opt/carpool/bin/pip install --no-cache-dir --constraint constraints.txt . \
    && /opt/carpool/bin/python -c "from carpool.transport.broker import jars; jars.fetch(lambda: None)" \
    && chmod -R a+rX /opt/carpool/cache

FROM python:3.14-slim
RUN useradd --uid 10001 --create-home carpool \
    && install --directory --mode 700 --owner carpool /var/lib/carpool
COPY --from=build /opt/carpool /opt/carpool
ENV PATH=/opt/carpool/bin:$PATH \
    CARPOOL_CACHE_DIR=/opt/carpool/cache \
    CARPOOL_DATA_DIR=/var/lib/carpool \
    CARPOOL_HOST=0.0.0.0 \
    CARPOOL_PORT=8400
USER 10001
# Mount the settings at /etc/carpool/carpool.toml.
WORKDIR /etc/carpool
VOLUME /var/lib/carpool
EXPOSE 8400
HEALTHCHECK --interval=10s --start-period=60s \
    CMD ["python", "-c", "import os, urllib.request as r; r.urlopen(f\"http://127.0.0.1:{os.environ['CARPOOL_PORT']}/readyz\", timeout=5)"]
ENTRYPOINT ["carpool"]
CMD ["up"]
