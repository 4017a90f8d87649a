# Targets: cpu (the default), openvino, cuda and cann. Each base needs Python 3.11 with venv.
# It needs BuildKit or podman. Docker's legacy builder would build every target, on Huawei's image too.
ARG BASE_IMAGE=python:3.11-slim-bookworm
ARG CANN_IMAGE=ascendai/cann:8.3.rc1-910b-ubuntu22.04-py3.11
# Any of geo, tracing and video, with a comma between them.
ARG EXTRAS=""

FROM ${BASE_IMAGE} AS builder
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
RUN python3 -m venv /tools && python3 -m venv --without-pip /opt/segserve

FROM builder AS app
COPY pyproject.toml README.md LICENSE NOTICE /src/
COPY model_store/portrait /src/model_store/portrait
COPY service /src/service
RUN /tools/bin/pip install --no-deps --target /app /src && sed -i '1c#!/opt/segserve/bin/python' /app/bin/segserve
COPY scripts/healthcheck.py /app/

FROM builder AS lists
ARG EXTRAS
COPY requirements /requirements
RUN touch /requirements/extras.txt && for extra in $(echo "$EXTRAS" | tr , ' '); do \
      case "$extra" in \
        geo|tracing|video) echo "-r $extra.txt" >> /requirements/extras.txt ;; \
        *) echo "EXTRAS takes geo, tracing and video, not $extra" >&2; exit 1 ;; \
      esac; \
    done

FROM lists AS cpu-packages
RUN /tools/bin/pip --python /opt/segserve/bin/python install --no-deps -r /requirements/cpu.txt -r /requirements/extras.txt

FROM lists AS openvino-packages
RUN /tools/bin/pip --python /opt/segserve/bin/python install --no-deps -r /requirements/openvino.txt -r /requirements/extras.txt

# CUDA and cuDNN come as wheels, so this needs no CUDA base image.
FROM lists AS cuda-packages
RUN /tools/bin/pip --python /opt/segserve/bin/python install --no-deps -r /requirements/cuda.txt -r /requirements/extras.txt

FROM ${BASE_IMAGE} AS runtime
ARG EXTRAS
# rasterio's wheel links to the system's libexpat, which slim images lack.
RUN if echo "$EXTRAS" | grep -q geo && ! ldconfig -p | grep -q libexpat.so.1; then \
      apt-get update && apt-get install -y --no-install-recommends libexpat1 && rm -rf /var/lib/apt/lists/*; \
    fi
ENV PATH=/app/bin:/opt/segserve/bin:$PATH PYTHONPATH=/app SEGSERVE_HOST=0.0.0.0 ORT_DISABLE_TELEMETRY=1
# A store mounted at /model_store is served; with none, the built-in model is.
WORKDIR /
USER 10001:10001
EXPOSE 8080
HEALTHCHECK --interval=15s --timeout=5s --start-period=60s CMD ["python", "/app/healthcheck.py"]
ENTRYPOINT ["segserve"]
CMD ["serve"]

FROM ${CANN_IMAGE} AS cann
COPY --from=lists /requirements /opt/requirements
# The compiler runs in our process, and imports the packages that Huawei installed for it.
RUN python3 -m venv --system-site-packages /opt/segserve && /opt/segserve/bin/pip install --no-cache-dir --no-deps \
    -r /opt/requirements/cann.txt -r /opt/requirements/extras.txt
# The driver's devices belong to HwHiAiUser, and the toolkit looks up its user by id.
RUN (getent group 1000 || groupadd --gid 1000 HwHiAiUser) && \
    (getent passwd 1000 || useradd --uid 1000 --gid 1000 --home-dir /tmp --no-create-home HwHiAiUser)
COPY --from=app /app /app
# The toolkit writes its logs and compiled kernels under these.
ENV PYTHONPATH=/app${PYTHONPATH:+:$PYTHONPATH} SEGSERVE_HOST=0.0.0.0 SEGSERVE_PROVIDER=cann ORT_DISABLE_TELEMETRY=1 \
    HOME=/tmp ASCEND_WORK_PATH=/tmp ASCEND_CACHE_PATH=/tmp
# The compiler writes ./kernel_meta. From here, the entry point has to name the store.
WORKDIR /tmp
USER 1000:1000
EXPOSE 8080
HEALTHCHECK --interval=15s --timeout=5s --start-period=600s \
    CMD ["/opt/segserve/bin/python", "/app/healthcheck.py"]
ENTRYPOINT ["bash", "-c", "source /usr/local/Ascend/ascend-toolkit/set_env.sh; \
    if [[ -d /model_store && ! -d model_store ]]; then export SEGSERVE_STORE=${SEGSERVE_STORE:-/model_store}; fi; \
    exec /app/bin/segserve \"$@\"", "--"]
CMD ["serve"]

FROM runtime AS cuda
ENV SEGSERVE_PROVIDER=cuda NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY --from=cuda-packages /opt/segserve /opt/segserve
COPY --from=app /app /app

FROM runtime AS openvino
ENV SEGSERVE_PROVIDER=openvino
COPY --from=openvino-packages /opt/segserve /opt/segserve
COPY --from=app /app /app

FROM runtime AS cpu
COPY --from=cpu-packages /opt/segserve /opt/segserve
COPY --from=app /app /app
