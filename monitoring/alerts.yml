groups:
  - name: glm-server
    rules:
      - alert: GlmServerDown
        expr: up{job="glm-server"} == 0
        for: 15m  # a restart loads the model for several minutes
        labels: {severity: critical}
        annotations:
          summary: glm-server does not answer. See `just status`.

      - alert: GlmServerFailsRequests
        expr: >-
          sum(rate(glm_server_requests_total{status=~"5.."}[10m]))
          / sum(rate(glm_server_requests_total[10m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of requests fail or find the queue full. See `just logs`.

      - alert: GlmServerQueueIsLong
        expr: max(sglang:num_queue_reqs) > 8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests keep waiting. See who is busy, and consider --max-requests-per-key.

      - alert: GlmServerCacheIsFull
        expr: max(sglang:token_usage) > 0.95
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Running requests fill the KV cache. `glm-server plan --conversations N` shows what holds more.
