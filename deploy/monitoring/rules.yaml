# Prometheus's alert rules. After a change, run `make alerts`.
groups:
  - name: trtllm-sidecar
    rules:
      - alert: TrtllmEngineDown
        expr: sidecar_state{job="trtllm-sidecar", state="withdrawn"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The worker gets no requests, most often for a fault of its engine. /status on the probe port gives the reason.
          runbook_url: docs/alerts.md#trtllmenginedown
      # A sidecar that has restarted beside a dead engine is waiting, not withdrawn.
      - alert: TrtllmEngineNotStarting
        expr: sidecar_state{job="trtllm-sidecar", state="waiting"} == 1
        for: 20m
        labels: {severity: critical}
        annotations:
          summary: The worker has never served. /status on the probe port gives the reason.
          runbook_url: docs/alerts.md#trtllmenginenotstarting
      # An ejection can be over between two scrapes.
      - alert: TrtllmWorkerEjected
        expr: |
          max without (state) (sidecar_state{job="trtllm-sidecar", state="ejected"}) == 1
          or increase(sidecar_ejections_total{job="trtllm-sidecar"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: The worker has failed, stalled or answered wrongly while its peers did not, and has left routing. Check its engine and GPUs.
          runbook_url: docs/alerts.md#trtllmworkerejected
      # Also where it cannot be ejected, as when it is the only worker.
      - alert: TrtllmWrongAnswers
        expr: sidecar_wrong_answers{job="trtllm-sidecar"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The engine answers the sidecar's own prompts wrongly. `trtllm-sidecar status` says how.
          runbook_url: docs/alerts.md#trtllmwronganswers
      # By medians of at least 50 requests, so that a few stalls do not count.
      - alert: TrtllmWorkerSlow
        expr: |
          (
            histogram_quantile(0.5, rate(sidecar_inter_token_seconds_bucket{job="trtllm-sidecar"}[10m])) > 0.02
            > on (namespace, model, role) group_left () 3 * min by (namespace, model, role) (
              histogram_quantile(0.5, rate(sidecar_inter_token_seconds_bucket{job="trtllm-sidecar"}[10m]))
              and increase(sidecar_inter_token_seconds_count{job="trtllm-sidecar"}[10m]) >= 50
            )
            and increase(sidecar_inter_token_seconds_count{job="trtllm-sidecar"}[10m]) >= 50
          ) or (
            histogram_quantile(0.5, rate(sidecar_time_to_first_token_seconds_bucket{job="trtllm-sidecar"}[10m])) > 1
            > on (namespace, model, role) group_left () 3 * min by (namespace, model, role) (
              histogram_quantile(0.5, rate(sidecar_time_to_first_token_seconds_bucket{job="trtllm-sidecar"}[10m]))
              and increase(sidecar_time_to_first_token_seconds_count{job="trtllm-sidecar"}[10m]) >= 50
            )
            and increase(sidecar_time_to_first_token_seconds_count{job="trtllm-sidecar"}[10m]) >= 50
          )
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The worker's median time is three times that of the quickest of its peers.
          runbook_url: docs/alerts.md#trtllmworkerslow
      - alert: TrtllmRequestBlocked
        expr: sidecar_blocked_requests{job="trtllm-sidecar"} > 0
        labels: {severity: warning}
        annotations:
          summary: A request has made engines fail, and is refused. `trtllm-sidecar status` names it.
          runbook_url: docs/alerts.md#trtllmrequestblocked
      - alert: TrtllmSidecarDown
        expr: up{job="trtllm-sidecar"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The sidecar cannot be scraped. Check its log and the NetworkPolicy.
          runbook_url: docs/alerts.md#trtllmsidecardown
      - alert: TrtllmHandoffsAbandoned
        expr: increase(sidecar_handoffs_total{job="trtllm-sidecar", outcome="abandoned"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: KV blocks stay held until the prefill's timeout. The sidecar's log says why.
          runbook_url: docs/alerts.md#trtllmhandoffsabandoned
      - alert: TrtllmKvEventGaps
        expr: increase(sidecar_kv_clears_total{job="trtllm-sidecar", reason="gap"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Lost KV events could not be replayed. Check replay_endpoint and buffer_steps.
          runbook_url: docs/alerts.md#trtllmkveventgaps
      - alert: TrtllmKvSourceDown
        expr: sidecar_kv_source_connected{job="trtllm-sidecar"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A rank's KV events cannot be read, so the router does not know its cache.
          runbook_url: docs/alerts.md#trtllmkvsourcedown
      - alert: TrtllmLoadStale
        expr: sidecar_load_age_seconds{job="trtllm-sidecar"} > 30
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The engine reports no KV load, so the router has only the sidecar's estimate.
          runbook_url: docs/alerts.md#trtllmloadstale
      - alert: TrtllmEventLoopLag
        expr: rate(sidecar_event_loop_lag_seconds_sum{job="trtllm-sidecar"}[5m]) > 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The sidecar lacks CPU, and tokens wait for it. Give it more CPU, or raise the engine's stream_interval.
          runbook_url: docs/alerts.md#trtllmeventlooplag
      - alert: TrtllmCardConflict
        expr: sidecar_card_conflict{job="trtllm-sidecar"} == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The worker's model card differs from its peers', so it gets no requests.
          runbook_url: docs/alerts.md#trtllmcardconflict
      - alert: TrtllmWorkerIdle
        expr: |
          avg_over_time(sidecar_open_requests{job="trtllm-sidecar"}[10m]) == 0
          and on (instance)
            sum by (instance) (increase(sidecar_requests_total{job="trtllm-sidecar"}[10m])) == 0
          and on (instance)
            min_over_time(sidecar_state{job="trtllm-sidecar", state="serving"}[10m]) == 1
          and on (namespace, model, role)
            max by (namespace, model, role) (avg_over_time(sidecar_open_requests{job="trtllm-sidecar"}[10m])) > 2
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The worker is ready and gets no requests, while one of its peers is busy.
          runbook_url: docs/alerts.md#trtllmworkeridle
      - alert: TrtllmKvHitRateDropped
        expr: |
          2 * sum by (namespace, model) (rate(sidecar_cached_tokens_total{job="trtllm-sidecar"}[15m]))
            / sum by (namespace, model) (rate(sidecar_prompt_tokens_total{job="trtllm-sidecar"}[15m]))
          < (
            sum by (namespace, model) (rate(sidecar_cached_tokens_total{job="trtllm-sidecar"}[6h]))
              / sum by (namespace, model) (rate(sidecar_prompt_tokens_total{job="trtllm-sidecar"}[6h]))
            > 0.2
          )
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The share of prompt tokens found in the cache is under half of what it has been.
          runbook_url: docs/alerts.md#trtllmkvhitratedropped
      - alert: TrtllmFrontendDown
        expr: up{job="trtllm-frontend"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The frontend cannot be scraped. Check its log and the NetworkPolicy.
          runbook_url: docs/alerts.md#trtllmfrontenddown
      # A client's own mistake, or its leaving, is no error of ours. It is not by model, since
      # the frontend counts every 404 under one name, whose share of errors is always 100%.
      - alert: TrtllmErrorRate
        expr: |
          sum by (namespace) (rate(dynamo_frontend_requests_total{job="trtllm-frontend", status="error", error_type!~"validation|cancelled|not_implemented"}[5m]))
          / sum by (namespace) (rate(dynamo_frontend_requests_total{job="trtllm-frontend"}[5m]))
          > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 2% of the clients' requests fail.
          runbook_url: docs/alerts.md#trtllmerrorrate
      - alert: TrtllmSlowFirstToken
        expr: |
          histogram_quantile(0.95, sum by (namespace, model, le) (rate(dynamo_frontend_time_to_first_token_seconds_bucket{job="trtllm-frontend"}[5m])))
          > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in twenty waits over 5 s for its first token.
          runbook_url: docs/alerts.md#trtllmslowfirsttoken
