# Add this to Prometheus's rule_files, or paste the groups into a PrometheusRule.
groups:
  - name: segserve
    rules:
      - alert: SegserveModelDown
        expr: max by (namespace, job, model, state) (segserve_model_state{state=~"failed|missing"}) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The model {{ $labels.model }} is {{ $labels.state }}; /models has the cause."
      - alert: SegserveReloadFailed
        expr: >-
          max by (namespace, job, model)
          (segserve_model_error == 1 and ignoring (state) segserve_model_state{state=~"ready|idle"} == 1)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A change to {{ $labels.model }} failed to load, so a restart would lose the model."
      - alert: SegserveErrors
        expr: >-
          sum by (namespace, job, model) (rate(segserve_requests_total{status=~"5.."}[5m]))
          / sum by (namespace, job, model) (rate(segserve_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 5% of the requests for {{ $labels.model }} fail or are turned away."
      - alert: SegserveLongQueue
        expr: sum by (namespace, job) (segserve_queue_depth) / sum by (namespace, job) (segserve_workers) > 8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 8 requests wait for each core or device; add replicas.
