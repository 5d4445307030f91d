apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: trtllm-sidecar
spec:
  groups:
    - name: trtllm-sidecar
      rules:
        - alert: TrtllmEngineDown
          expr: sidecar_state{job="trtllm-sidecar", state="withdrawn"} == 1
          for: 1m
          labels: {severity: critical}
          annotations:
            summary: The worker gets no requests, most often for a fault of its engine. /status on the probe port gives the reason.
        # A sidecar that has restarted beside a dead engine is waiting, not withdrawn.
        - alert: TrtllmEngineNotStarting
          expr: sidecar_state{job="trtllm-sidecar", state="waiting"} == 1
          for: 20m
          labels: {severity: critical}
          annotations:
            summary: The worker has never served. /status on the probe port gives the reason.
        - alert: TrtllmSidecarDown
          expr: up{job="trtllm-sidecar"} == 0
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: The sidecar cannot be scraped. Check its log and the NetworkPolicy.
        - alert: TrtllmHandoffsAbandoned
          expr: increase(sidecar_handoffs_total{job="trtllm-sidecar", outcome="abandoned"}[10m]) > 0
          labels: {severity: warning}
          annotations:
            summary: KV blocks stay held until the prefill's timeout. The sidecar's log says why.
        - alert: TrtllmKvEventGaps
          expr: increase(sidecar_kv_clears_total{job="trtllm-sidecar", reason="gap"}[15m]) > 0
          labels: {severity: warning}
          annotations:
            summary: Lost KV events could not be replayed. Check replay_endpoint and buffer_steps.
        - alert: TrtllmKvSourceDown
          expr: sidecar_kv_source_connected{job="trtllm-sidecar"} == 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: A rank's KV events cannot be read, so the router does not know its cache.
        - alert: TrtllmLoadStale
          expr: sidecar_load_age_seconds{job="trtllm-sidecar"} > 30
          for: 2m
          labels: {severity: warning}
          annotations:
            summary: The engine reports no KV load, so the router has only the sidecar's estimate.
        - alert: TrtllmEventLoopLag
          expr: rate(sidecar_event_loop_lag_seconds_sum{job="trtllm-sidecar"}[5m]) > 0.1
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: The sidecar lacks CPU, and tokens wait for it. Raise its CPU limit or the engine's stream_interval.
