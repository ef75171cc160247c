# From the repository's root: docker build -f deploy/Dockerfile -t IMAGE:TAG .
ARG BASE=python:3.11-slim

FROM ${BASE} AS build
# Optional channels, such as gnmi,snmp.
ARG EXTRAS=""
WORKDIR /src
COPY pyproject.toml README.md ./
COPY fabricwatch fabricwatch
COPY parsers parsers
COPY alerts alerts
COPY probe probe
RUN python -m venv /opt/fabricwatch \
    && /opt/fabricwatch/bin/pip install --no-cache-dir ".${EXTRAS:+[$EXTRAS]}" \
    && mkdir /state
# The probe is built here and left beside its source, so that the image needs no compiler.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && cp "$(/opt/fabricwatch/bin/fabricwatch probe path)" /opt/fabricwatch/lib/*/site-packages/fabricwatch/_data/probe/

FROM ${BASE}
COPY --from=build /opt/fabricwatch /opt/fabricwatch
COPY --from=build --chown=65532:65532 /state /var/lib/fabricwatch
ENV PATH=/opt/fabricwatch/bin:$PATH HOME=/var/lib/fabricwatch XDG_STATE_HOME=/var/lib/fabricwatch
# A number, so that Kubernetes can check runAsNonRoot.
USER 65532:65532
EXPOSE 9478
ENTRYPOINT ["fabricwatch"]
CMD ["--help"]
