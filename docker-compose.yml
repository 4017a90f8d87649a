# docker compose up        CPU, on port 8080
# docker compose up cuda   NVIDIA, on port 8081
# docker compose up cann   Ascend, on port 8082
x-models: &models ./model_store:/model_store:ro

x-args: &args
  EXTRAS: ${EXTRAS:-}

x-common: &common
  volumes: [*models]
  environment:
    SEGSERVE_STORE: /model_store
    SEGSERVE_REQUIRED_MODELS: ${SEGSERVE_REQUIRED_MODELS:-all}
    SEGSERVE_API_KEY: ${SEGSERVE_API_KEY:-}
    SEGSERVE_DEFAULT_MODEL: ${SEGSERVE_DEFAULT_MODEL:-}
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: on-failure:3
  stop_grace_period: 250s

services:
  segserve:
    <<: *common
    build: {context: ., target: cpu, args: *args}
    ports: ["127.0.0.1:8080:8080"]

  cuda:
    <<: *common
    profiles: [cuda]
    build: {context: ., target: cuda, args: *args}
    ports: ["127.0.0.1:8081:8080"]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

  cann:
    <<: *common
    profiles: [cann]
    build: {context: ., target: cann, args: *args}
    ports: ["127.0.0.1:8082:8080"]
    devices: [/dev/davinci0, /dev/davinci_manager, /dev/devmm_svm, /dev/hisi_hdc]
    volumes:
      - *models
      - /usr/local/dcmi:/usr/local/dcmi:ro
      - /usr/local/bin/npu-smi:/usr/local/bin/npu-smi:ro
      - /usr/local/Ascend/driver/lib64:/usr/local/Ascend/driver/lib64:ro
      - /usr/local/Ascend/driver/version.info:/usr/local/Ascend/driver/version.info:ro
      - /etc/ascend_install.info:/etc/ascend_install.info:ro
