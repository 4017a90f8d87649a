rule_files: [../../deploy/prometheus/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'segserve_model_state{model="good", state="ready"}', values: 1+0x20}
      - {series: 'segserve_model_state{model="good", state="failed"}', values: 0+0x20}
      - {series: 'segserve_model_error{model="good"}', values: 0+0x20}
      - {series: 'segserve_model_state{model="bad", state="failed"}', values: 1+0x20}
      - {series: 'segserve_model_state{model="bad", state="ready"}', values: 0+0x20}
      - {series: 'segserve_model_error{model="bad"}', values: 1+0x20}
      - {series: 'segserve_model_state{model="gone", state="missing"}', values: 1+0x20}
      - {series: 'segserve_model_state{model="stale", state="ready"}', values: 1+0x20}
      - {series: 'segserve_model_error{model="stale"}', values: 1+0x20}
      - {series: 'segserve_model_state{model="unused", state="idle"}', values: 1+0x20}
      - {series: 'segserve_model_state{model="closed", state="idle"}', values: 1+0x20}
      - {series: 'segserve_model_error{model="closed"}', values: 1+0x20}
      - {series: 'segserve_requests_total{model="good", status="200"}', values: 0+100x20}
      - {series: 'segserve_requests_total{model="good", status="422"}', values: 0+100x20}
      - {series: 'segserve_requests_total{model="good", status="503"}', values: 0+1x20}
      - {series: 'segserve_requests_total{model="stale", status="200"}', values: 0+100x20}
      - {series: 'segserve_requests_total{model="stale", status="500"}', values: 0+10x20}
      - {series: segserve_workers, values: 2+0x20}
      - {series: segserve_queue_depth, values: 10+0x5 40+0x14}
    alert_rule_test:
      - {eval_time: 1m, alertname: SegserveModelDown}
      - eval_time: 3m
        alertname: SegserveModelDown
        exp_alerts:
          - exp_labels: {severity: critical, model: bad, state: failed}
            exp_annotations: {summary: The model bad is failed; /models has the cause.}
          - exp_labels: {severity: critical, model: gone, state: missing}
            exp_annotations: {summary: The model gone is missing; /models has the cause.}
      - eval_time: 6m
        alertname: SegserveReloadFailed
        exp_alerts:
          - exp_labels: {severity: warning, model: closed}
            exp_annotations: {summary: "A change to closed failed to load, so a restart would lose the model."}
          - exp_labels: {severity: warning, model: stale}
            exp_annotations: {summary: "A change to stale failed to load, so a restart would lose the model."}
      - eval_time: 10m
        alertname: SegserveErrors
        exp_alerts:
          - exp_labels: {severity: critical, model: stale}
            exp_annotations: {summary: Over 5% of the requests for stale fail or are turned away.}
      - {eval_time: 12m, alertname: SegserveLongQueue}
      - eval_time: 17m
        alertname: SegserveLongQueue
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: Over 8 requests wait for each core or device; add replicas.}
