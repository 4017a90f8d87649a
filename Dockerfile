# Targets: cpu (the default), cuda and cann. Each base needs Python 3.11 with venv.
ARG BASE_IMAGE=python:3.11-slim-bookworm
ARG CANN_IMAGE=ascendai/cann:8.3.rc1-910b-ubuntu22.04-py3.11

FROM ${BASE_IMAGE} AS builder
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
RUN python3 -m venv /tools && python3 -m venv --without-pip /opt/segserve

FROM builder AS app
COPY pyproject.toml README.md LICENSE NOTICE /src/
COPY model_store/portrait /src/model_store/portrait
COPY service /src/service
RUN /tools/bin/pip install --no-deps --target /app /src && sed -i '1c#!/opt/segserve/bin/python' /app/bin/segserve
COPY scripts/healthcheck.py /app/

FROM builder AS cpu-packages
COPY requirements/cpu.txt .
RUN /tools/bin/pip --python /opt/segserve/bin/python install --no-deps -r cpu.txt

# CUDA and cuDNN come as wheels, so this needs no CUDA base image.
FROM builder AS cuda-packages
COPY requirements/cuda.txt .
RUN /tools/bin/pip --python /opt/segserve/bin/python install --no-deps -r cuda.txt

FROM ${BASE_IMAGE} AS runtime
ENV PATH=/app/bin:/opt/segserve/bin:$PATH PYTHONPATH=/app SEGSERVE_HOST=0.0.0.0 ORT_DISABLE_TELEMETRY=1
# A store mounted at /model_store is served; with none, the built-in model is.
WORKDIR /
USER 10001:10001
EXPOSE 8080
HEALTHCHECK --interval=15s --timeout=5s --start-period=60s CMD ["python", "/app/healthcheck.py"]
ENTRYPOINT ["segserve"]
CMD ["serve"]

FROM ${CANN_IMAGE} AS cann
COPY requirements/cann.txt /tmp/
RUN python3 -m venv /opt/segserve && /opt/segserve/bin/pip install --no-cache-dir --no-deps -r /tmp/cann.txt
COPY --from=app /app /app
# The toolkit writes its logs and compiled kernels under these.
ENV PYTHONPATH=/app${PYTHONPATH:+:$PYTHONPATH} SEGSERVE_HOST=0.0.0.0 SEGSERVE_PROVIDER=cann ORT_DISABLE_TELEMETRY=1 \
    HOME=/tmp ASCEND_WORK_PATH=/tmp ASCEND_CACHE_PATH=/tmp
WORKDIR /
# The driver's devices belong to HwHiAiUser.
USER 1000:1000
EXPOSE 8080
HEALTHCHECK --interval=15s --timeout=5s --start-period=600s \
    CMD ["/opt/segserve/bin/python", "/app/healthcheck.py"]
ENTRYPOINT ["bash", "-c", "source /usr/local/Ascend/ascend-toolkit/set_env.sh; exec /app/bin/segserve \"$@\"", "--"]
CMD ["serve"]

FROM runtime AS cuda
ENV SEGSERVE_PROVIDER=cuda NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY --from=cuda-packages /opt/segserve /opt/segserve
COPY --from=app /app /app

FROM runtime AS cpu
COPY --from=cpu-packages /opt/segserve /opt/segserve
COPY --from=app /app /app
