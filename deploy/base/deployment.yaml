apiVersion: apps/v1
kind: Deployment
metadata:
  name: segserve
  labels: {app.kubernetes.io/name: segserve}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: segserve}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {app.kubernetes.io/name: segserve}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9090"
        prometheus.io/path: /metrics
    spec:
      # The drain, then the timeout once for an upload and once for its work.
      terminationGracePeriodSeconds: 250
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: segserve
          image: segserve:0.2.0
          args: [serve]
          ports:
            - {name: http, containerPort: 8080}
            - {name: metrics, containerPort: 9090}
          env:
            - {name: SEGSERVE_METRICS_PORT, value: "9090"}
            - {name: SEGSERVE_REQUIRED_MODELS, value: all}
            - {name: SEGSERVE_DRAIN_SECONDS, value: "5"}
            - {name: SEGSERVE_LOG_FORMAT, value: json}
            - name: SEGSERVE_API_KEY
              valueFrom:
                secretKeyRef: {name: segserve, key: api-key}
          # The limits set the thread count and the memory budget; see docs/performance.md.
          resources:
            requests: {cpu: "2", memory: 2Gi}
            limits: {cpu: "2", memory: 2Gi}
          # Not /readyz: a restart cannot mend a broken model, and would hide its error.
          startupProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
