apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: segserve
spec:
  annotations:
    prometheus.kserve.io/port: "9090"
    prometheus.kserve.io/path: /metrics
  # Its own name, since Triton claims onnx and the Paddle server claims paddle.
  supportedModelFormats:
    - {name: segserve, version: "1", autoSelect: true}
  protocolVersions: [v2]
  containers:
    - name: kserve-container
      image: segserve:0.2.0
      args: [serve, /mnt/models, "--default-model={{.Name}}"]
      env:
        - {name: SEGSERVE_METRICS_PORT, value: "9090"}
        - {name: SEGSERVE_REQUIRED_MODELS, value: all}
        - {name: SEGSERVE_DRAIN_SECONDS, value: "5"}
        - {name: SEGSERVE_LOG_FORMAT, value: json}
      resources:
        requests: {cpu: "2", memory: 2Gi}
        limits: {cpu: "2", memory: 2Gi}
      # KServe's default probe is TCP, and the port opens before the model has loaded.
      readinessProbe:
        httpGet: {path: /v2/health/ready, port: 8080}
        periodSeconds: 2
        timeoutSeconds: 2
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
      volumeMounts:
        - {name: tmp, mountPath: /tmp}
  volumes:
    - {name: tmp, emptyDir: {}}
