# Prometheus rules for nodes that are scraped as job="toolway". `namespace`, if they have it, tells installations apart.
# A tenant's failing server is not the operator's fault, so its alert only informs. A tenant's reached limit has none.
groups:
  - name: toolway
    rules:
      - alert: ToolwayAbsent
        expr: absent(up{job="toolway"} == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No node is scraped as job="toolway", so the other alerts cannot fire.

      - alert: ToolwayNodeDown
        expr: up{job="toolway"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer on its internal port."

      - alert: ToolwayNoWorkers
        expr: max by (namespace) (toolway_workers{job="toolway"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No worker is ready, so no session opens and no run goes on.

      - alert: ToolwayDatabaseUnreachable
        expr: toolway_database_up{job="toolway"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot reach Postgres, and no longer serves from its caches."

      - alert: ToolwayDatabasePoolBusy
        expr: toolway_database_waiting{job="toolway"} > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps waiting for connections. Look for slow queries, or raise TOOLWAY_DATABASE_CONNECTIONS."

      - alert: ToolwayRedisUnreachable
        expr: toolway_redis_up{job="toolway"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot reach Redis, so events are late and rate limits are approximate."

      # 502 and 504 are upstream servers' failures. The floor keeps one error on an idle night from paging.
      - alert: ToolwayErrors
        expr: |
          sum by (namespace) (rate(http_server_request_duration_seconds_count{job="toolway", http_response_status_code=~"500|503"}[5m])) > 0.05
            > 0.02 * sum by (namespace) (rate(http_server_request_duration_seconds_count{job="toolway"}[5m]))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: More than 2% of requests end in 500 or 503.

      - alert: ToolwaySheddingLoad
        expr: rate(toolway_refusals_total{job="toolway", limit=~"node_.*"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refuses requests at its limit {{ $labels.limit }}. Add nodes."

      - alert: ToolwaySessionsNearLimit
        expr: toolway_sessions{job="toolway"} > 0.7 * toolway_sessions_max{job="toolway"}
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is about to close idle sessions to make room. Add workers, or raise TOOLWAY_MAX_SESSIONS."

      # A stopping worker declines hops, which is no fault.
      - alert: ToolwayHopsFailing
        expr: |
          sum by (namespace) (rate(toolway_hops_total{job="toolway", outcome=~"unreachable|broken"}[5m]))
            > 0.02 * sum by (namespace) (rate(toolway_hops_total{job="toolway"}[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: More than 2% of hops between nodes fail. Check TOOLWAY_ADVERTISE_URL and the network's policies.

      - alert: ToolwayCallLogDropping
        expr: increase(toolway_call_log_dropped_total{job="toolway"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has logged calls without their payloads, since Postgres did not keep up."

      # At full speed, a node that keeps up has about 3,000 calls queued.
      - alert: ToolwayCallLogBehind
        expr: toolway_call_log_queued{job="toolway"} > 50000
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot write its call log. A crash would lose those calls, and new ones will be refused."

      - alert: ToolwayLogLinesDropped
        expr: increase(toolway_log_lines_dropped_total{job="toolway"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has dropped log lines, because its stderr is not read fast enough."

      - alert: ToolwaySharedServerFailing
        expr: max by (namespace) (toolway_servers_failing{job="toolway", owner="operator"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A shared server is failing. GET /v1/shared/servers shows which.

      - alert: ToolwayTenantServerFailing
        expr: max by (namespace) (toolway_servers_failing{job="toolway", owner="tenant"}) > 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: A tenant's server is failing. Search the log for "a server is failing".

      - alert: ToolwaySharedProviderUnavailable
        expr: |
          sum by (namespace) (rate(toolway_provider_attempts_total{job="toolway", owner="operator", outcome="unavailable"}[5m]))
            > 0.25 * sum by (namespace) (rate(toolway_provider_attempts_total{job="toolway", owner="operator"}[5m]))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: More than a quarter of the turns at shared providers find them down, silent or overloaded.

      - alert: ToolwayInstallFailing
        expr: toolway_installs{job="toolway", state="failed"} > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot run a template's install. Its log has the cause."
