# Prometheus's alert rules for one cluster: see docs/dashboards.md. They expect the scrape job to
# be named tokenloom. The Helm chart puts its own job and namespace in that matcher's place.
groups:
  - name: tokenloom-routers
    rules:
      - alert: TokenloomNoRouter
        expr: absent(tokenloom_router_up{job="tokenloom"} == 1)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No router answers.
          description: The cluster is down, or Prometheus cannot read its metrics.
      - alert: TokenloomRouterDown
        expr: >-
          max by (instance) (up{job="tokenloom"} == 0 or tokenloom_router_up{job="tokenloom"} == 0)
          and on () tokenloom_router_up{job="tokenloom"} == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The router at {{ $labels.instance }} does not answer.
          description: The other routers have its clients. See its log.
      - alert: TokenloomNoDetokenizer
        expr: max by (instance) (tokenloom_detokenizers{job="tokenloom"}) == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: The router at {{ $labels.instance }} has no detokenizer.
          description: It cannot turn tokens into text. See its log.
      - alert: TokenloomReloadFailed
        expr: max by (instance) (tokenloom_reload_failed{job="tokenloom"}) == 1
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: The router at {{ $labels.instance }} refused its changed cluster file.
          description: The earlier models and keys still apply. `tokenloom reload` gives the reason.
      - alert: TokenloomOverloaded
        expr: sum(rate(tokenloom_refusals_total{job="tokenloom"}[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Calls keep being refused for overload.
          description: Add workers, or raise --max-requests if longer queues are acceptable.
      - alert: TokenloomMalformedFrames
        expr: sum by (instance) (rate(tokenloom_malformed_frames_total{job="tokenloom"}[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The router at {{ $labels.instance }} keeps getting messages that do not decode.
          description: A client or a worker does not speak its protocol.

  - name: tokenloom-models
    rules:
      - alert: TokenloomModelDown
        expr: max by (model) (tokenloom_model_state{job="tokenloom", state="down"}) == 1
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: The model {{ $labels.model }} has no worker that can answer.
          description: Its workers are not running, are sick, or cannot reach one of the routers.
      - alert: TokenloomModelFailed
        expr: max by (model) (tokenloom_model_state{job="tokenloom", state="failed"}) == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: The model {{ $labels.model }} did not load.
          description: Its requests fail. `tokenloom status` gives the reason.
      - alert: TokenloomModelSlowToLoad
        expr: >-
          sum by (model) (tokenloom_model_open_calls{job="tokenloom"}) > 0
          and max by (model) (tokenloom_model_state{job="tokenloom", state=~"cold|loading"}) == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Calls have been waiting for the model {{ $labels.model }} to load.
          description: It is still downloading, has no room, or nothing has started a worker.
      - alert: TokenloomSlowFirstToken
        expr: >-
          histogram_quantile(0.95, sum by (model, le) (
            rate(tokenloom_time_to_first_token_seconds_bucket{job="tokenloom"}[5m])
          )) > 10
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Over 5% of requests to {{ $labels.model }} wait over 10 s for a first token.
          description: If they spend that time in the queue, add workers.
      - alert: TokenloomRequestsFailing
        expr: >-
          sum by (model) (rate(tokenloom_tenant_failures_total{job="tokenloom"}[5m]))
          / sum by (model) (rate(tokenloom_tenant_requests_total{job="tokenloom"}[5m])) > 0.05
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: Over 5% of tenants' requests to {{ $labels.model }} fail.
          description: The router's log has the reason for each.

  - name: tokenloom-workers
    rules:
      - alert: TokenloomWorkerSetAside
        expr: max by (model, worker) (tokenloom_worker_set_aside{job="tokenloom"}) == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The worker {{ $labels.worker }} of {{ $labels.model }} is sick.
          description: It is stalled, failing or slow, and nothing has restarted it.
      - alert: TokenloomRequestsKeepMoving
        expr: sum(rate(tokenloom_migrations_total{job="tokenloom"}[10m])) > 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: Requests keep moving from one worker to another.
          description: Unless a long rollout is under way, workers are crashing or being cut off.
      - alert: TokenloomFrequentPreemptions
        expr: >-
          sum by (model) (
            max by (model, worker) (rate(tokenloom_preemptions_total{job="tokenloom"}[5m]))
          ) > 0.1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Workers of {{ $labels.model }} pause over six requests a minute.
          description: They lack KV cache or slots. Raise --kv-tokens, or add workers.

  - name: tokenloom-tenants
    rules:
      - alert: TokenloomTenantAtItsLimit
        expr: >-
          sum by (tenant, reason) (
            rate(tokenloom_tenant_refusals_total{job="tokenloom", reason=~"tokens|requests"}[5m])
          ) > 0
        for: 15m
        labels: { severity: info }
        annotations:
          summary: The tenant {{ $labels.tenant }} keeps meeting its limit on {{ $labels.reason }}.
          description: Raise its tokens_per_minute or max_open_requests, or have it slow down.
