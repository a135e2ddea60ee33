# The agent alone; the training image needs ml-debug-agent of the same version.
#   docker build -f deploy/Dockerfile -t ml-debug-agent:0.2.0 .
#
# Tested: never built. A test checks only that its command line is one that the agent accepts.

FROM python:3.11-slim AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++
COPY . /source
RUN python -m venv /opt/debug-agent && /opt/debug-agent/bin/pip install --no-cache-dir "/source[s3]"

FROM python:3.11-slim
COPY --from=build /opt/debug-agent /opt/debug-agent
ENV PATH=/opt/debug-agent/bin:$PATH
RUN useradd --uid 1000 --create-home agent
USER 1000
ENTRYPOINT ["debug-agent"]
CMD ["start", "--config", "/etc/debug-agent/probes.toml"]
