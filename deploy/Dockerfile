# From the repository's root: docker build --file deploy/Dockerfile --tag trtllm-sidecar:0.3.0 .
FROM python:3.12-slim AS build
WORKDIR /source
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY src src
RUN python -m venv /opt/sidecar
RUN /opt/sidecar/bin/pip install --no-cache-dir --constraint constraints.txt '.[tracing]'

FROM python:3.12-slim
COPY --from=build /opt/sidecar /opt/sidecar
# /tmp is the only folder that the sidecar writes to.
ENV PATH=/opt/sidecar/bin:$PATH HOME=/tmp
USER 1000:1000
# The probe port is the deployment's choice, so the probes are in the manifests.
HEALTHCHECK NONE
ENTRYPOINT ["trtllm-sidecar"]
