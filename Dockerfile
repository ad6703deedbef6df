FROM python:3.11-bookworm AS build
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY native native
COPY src src
RUN python -m venv /opt/gpuslice && /opt/gpuslice/bin/pip install --no-cache-dir .

# Passthrough names its resources from pci.ids, and Debian 12's lacks the H200 and later cards.
FROM debian:trixie-slim AS names
RUN apt-get update && apt-get install --yes --no-install-recommends pci.ids

FROM python:3.11-slim-bookworm
COPY --from=names /usr/share/misc/pci.ids /usr/share/misc/
COPY --from=build /opt/gpuslice /opt/gpuslice
ENV PATH=/opt/gpuslice/bin:$PATH
USER 65532:65532
ENTRYPOINT ["gpuslice"]
