FROM python:3.11-bookworm AS build
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY native native
COPY src src
RUN python -m venv /opt/gpuslice && /opt/gpuslice/bin/pip install --no-cache-dir .

FROM python:3.11-slim-bookworm
COPY --from=build /opt/gpuslice /opt/gpuslice
ENV PATH=/opt/gpuslice/bin:$PATH
USER 65532:65532
ENTRYPOINT ["gpuslice"]
