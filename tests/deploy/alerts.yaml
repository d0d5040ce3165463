# For `promtool test rules`. Each case has series that raise its alert beside similar ones that must not, and looks at
# the alerts both before and after the rule's delay.
rule_files: [../../deploy/alerts.yaml]
tests:
  - name: ToolwayAbsent
    interval: 1m
    input_series:
      - {series: 'up{job="toolway", instance="a"}', values: 1x9 0x10}
      - {series: 'up{job="other", instance="b"}', values: 1x20}
    alert_rule_test:
      - {alertname: ToolwayAbsent, eval_time: 14m}
      - alertname: ToolwayAbsent
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No node is scraped as job="toolway", so the other alerts cannot fire.

  - name: ToolwayNodeDown
    interval: 1m
    input_series:
      - {series: 'up{job="toolway", instance="a"}', values: 0x5}
      - {series: 'up{job="toolway", instance="b"}', values: 1x5}
      - {series: 'up{job="other", instance="c"}', values: 0x5}
    alert_rule_test:
      - {alertname: ToolwayNodeDown, eval_time: 4m}
      - alertname: ToolwayNodeDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, job: toolway, instance: a}
            exp_annotations:
              summary: a does not answer on its internal port.

  - name: ToolwayNoWorkers
    interval: 1m
    input_series:
      - {series: 'toolway_workers{job="toolway", namespace="bad", instance="a"}', values: 0x2}
      - {series: 'toolway_workers{job="toolway", namespace="good", instance="b"}', values: 0x2}
      - {series: 'toolway_workers{job="toolway", namespace="good", instance="c"}', values: 1x2}
    alert_rule_test:
      - {alertname: ToolwayNoWorkers, eval_time: 1m}
      - alertname: ToolwayNoWorkers
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: bad}
            exp_annotations:
              summary: No worker is ready, so no session opens and no run goes on.

  - name: ToolwayDatabaseUnreachable
    interval: 1m
    input_series:
      - {series: 'toolway_database_up{job="toolway", instance="a"}', values: 0 0}
      - {series: 'toolway_database_up{job="toolway", instance="b"}', values: 0 1}
    alert_rule_test:
      - {alertname: ToolwayDatabaseUnreachable, eval_time: 0m}
      - alertname: ToolwayDatabaseUnreachable
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: critical, job: toolway, instance: a}
            exp_annotations:
              summary: a cannot reach Postgres, and no longer serves from its caches.

  - name: ToolwayDatabasePoolBusy
    interval: 1m
    input_series:
      - {series: 'toolway_database_waiting{job="toolway", instance="a"}', values: 3x10}
      - {series: 'toolway_database_waiting{job="toolway", instance="b"}', values: 3 3 3 3 0 3x5}
    alert_rule_test:
      - {alertname: ToolwayDatabasePoolBusy, eval_time: 9m}
      - alertname: ToolwayDatabasePoolBusy
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job: toolway, instance: a}
            exp_annotations:
              summary: a keeps waiting for connections. Look for slow queries, or raise TOOLWAY_DATABASE_CONNECTIONS.

  - name: ToolwayRedisUnreachable
    interval: 1m
    input_series:
      - {series: 'toolway_redis_up{job="toolway", instance="a"}', values: 0x5}
      - {series: 'toolway_redis_up{job="toolway", instance="b"}', values: 1x5}
    alert_rule_test:
      - {alertname: ToolwayRedisUnreachable, eval_time: 4m}
      - alertname: ToolwayRedisUnreachable
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, job: toolway, instance: a}
            exp_annotations:
              summary: a cannot reach Redis, so events are late and rate limits are approximate.

  - name: ToolwayErrors
    interval: 1m
    input_series:
      - series: http_server_request_duration_seconds_count{job="toolway", namespace="bad", http_response_status_code="200"}
        values: 0+970x10
      - series: http_server_request_duration_seconds_count{job="toolway", namespace="bad", http_response_status_code="503"}
        values: 0+30x10
      - series: http_server_request_duration_seconds_count{job="toolway", namespace="few", http_response_status_code="200"}
        values: 0+990x10
      - series: http_server_request_duration_seconds_count{job="toolway", namespace="few", http_response_status_code="500"}
        values: 0+10x10
      - series: http_server_request_duration_seconds_count{job="toolway", namespace="idle", http_response_status_code="500"}
        values: 0+1x10
      - series: http_server_request_duration_seconds_count{job="toolway", namespace="upstream", http_response_status_code="502"}
        values: 0+900x10
      - series: http_server_request_duration_seconds_count{job="other", namespace="few", http_response_status_code="500"}
        values: 0+900x10
    alert_rule_test:
      - {alertname: ToolwayErrors, eval_time: 5m}
      - alertname: ToolwayErrors
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: bad}
            exp_annotations:
              summary: More than 2% of requests end in 500 or 503.

  - name: ToolwaySheddingLoad
    interval: 1m
    input_series:
      - {series: 'toolway_refusals_total{job="toolway", instance="a", limit="node_bytes"}', values: 0+1x12}
      - {series: 'toolway_refusals_total{job="toolway", instance="a", limit="requests_per_second"}', values: 0+99x12}
      - {series: 'toolway_refusals_total{job="toolway", instance="b", limit="node_requests"}', values: 0 500x11}
    alert_rule_test:
      - {alertname: ToolwaySheddingLoad, eval_time: 10m}
      - alertname: ToolwaySheddingLoad
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, job: toolway, instance: a, limit: node_bytes}
            exp_annotations:
              summary: a refuses requests at its limit node_bytes. Add nodes.

  - name: ToolwaySessionsNearLimit
    interval: 1m
    input_series:
      - {series: 'toolway_sessions{job="toolway", instance="a"}', values: 1401x15}
      - {series: 'toolway_sessions_max{job="toolway", instance="a"}', values: 2000x15}
      - {series: 'toolway_sessions{job="toolway", instance="b"}', values: 1401x15}
      - {series: 'toolway_sessions_max{job="toolway", instance="b"}', values: 2100x15}
    alert_rule_test:
      - {alertname: ToolwaySessionsNearLimit, eval_time: 14m}
      - alertname: ToolwaySessionsNearLimit
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: toolway, instance: a}
            exp_annotations:
              summary: a is about to close idle sessions to make room. Add workers, or raise TOOLWAY_MAX_SESSIONS.

  - name: ToolwayHopsFailing
    interval: 1m
    input_series:
      - {series: 'toolway_hops_total{job="toolway", namespace="bad", outcome="answered"}', values: 0+97x12}
      - {series: 'toolway_hops_total{job="toolway", namespace="bad", outcome="unreachable"}', values: 0+3x12}
      - {series: 'toolway_hops_total{job="toolway", namespace="good", outcome="answered"}', values: 0+49x12}
      - {series: 'toolway_hops_total{job="toolway", namespace="good", outcome="declined"}', values: 0+50x12}
      - {series: 'toolway_hops_total{job="toolway", namespace="good", outcome="broken"}', values: 0+1x12}
    alert_rule_test:
      - {alertname: ToolwayHopsFailing, eval_time: 10m}
      - alertname: ToolwayHopsFailing
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: bad}
            exp_annotations:
              summary: More than 2% of hops between nodes fail. Check TOOLWAY_ADVERTISE_URL and the network's policies.

  - name: ToolwayCallLogDropping
    interval: 1m
    input_series:
      - {series: 'toolway_call_log_dropped_total{job="toolway", instance="a"}', values: 0 0 7x15}
      - {series: 'toolway_call_log_dropped_total{job="toolway", instance="b"}', values: 7x17}
    alert_rule_test:
      - {alertname: ToolwayCallLogDropping, eval_time: 1m}
      - alertname: ToolwayCallLogDropping
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, job: toolway, instance: a}
            exp_annotations:
              summary: a has logged calls without their payloads, since Postgres did not keep up.
      - {alertname: ToolwayCallLogDropping, eval_time: 15m}

  - name: ToolwayCallLogBehind
    interval: 1m
    input_series:
      - {series: 'toolway_call_log_queued{job="toolway", instance="a"}', values: 0 60000x3}
      - {series: 'toolway_call_log_queued{job="toolway", instance="b"}', values: 3000x4}
    alert_rule_test:
      - {alertname: ToolwayCallLogBehind, eval_time: 1m}
      - alertname: ToolwayCallLogBehind
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, job: toolway, instance: a}
            exp_annotations:
              summary: a cannot write its call log. A crash would lose those calls, and new ones will be refused.

  - name: ToolwayLogLinesDropped
    interval: 1m
    input_series:
      - {series: 'toolway_log_lines_dropped_total{job="toolway", instance="a"}', values: 0 0 7x3}
      - {series: 'toolway_log_lines_dropped_total{job="toolway", instance="b"}', values: 7x5}
    alert_rule_test:
      - {alertname: ToolwayLogLinesDropped, eval_time: 1m}
      - alertname: ToolwayLogLinesDropped
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, job: toolway, instance: a}
            exp_annotations:
              summary: a has dropped log lines, because its stderr is not read fast enough.

  - name: ToolwaySharedServerFailing
    interval: 1m
    input_series:
      - {series: 'toolway_servers_failing{job="toolway", namespace="bad", owner="operator"}', values: 1x5}
      - {series: 'toolway_servers_failing{job="toolway", namespace="good", owner="tenant"}', values: 1x5}
    alert_rule_test:
      - {alertname: ToolwaySharedServerFailing, eval_time: 4m}
      - alertname: ToolwaySharedServerFailing
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: bad}
            exp_annotations:
              summary: A shared server is failing. GET /v1/shared/servers shows which.

  - name: ToolwayTenantServerFailing
    interval: 1m
    input_series:
      - {series: 'toolway_servers_failing{job="toolway", namespace="bad", owner="tenant"}', values: 1x15}
      - {series: 'toolway_servers_failing{job="toolway", namespace="good", owner="tenant"}', values: 0x15}
    alert_rule_test:
      - {alertname: ToolwayTenantServerFailing, eval_time: 14m}
      - alertname: ToolwayTenantServerFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: info, namespace: bad}
            exp_annotations:
              summary: A tenant's server is failing. Search the log for "a server is failing".

  - name: ToolwaySharedProviderUnavailable
    interval: 1m
    input_series:
      - {series: 'toolway_provider_attempts_total{job="toolway", namespace="bad", owner="operator", outcome="answered"}', values: 0+7x8}
      - {series: 'toolway_provider_attempts_total{job="toolway", namespace="bad", owner="operator", outcome="unavailable"}', values: 0+3x8}
      - {series: 'toolway_provider_attempts_total{job="toolway", namespace="good", owner="operator", outcome="answered"}', values: 0+9x8}
      - {series: 'toolway_provider_attempts_total{job="toolway", namespace="good", owner="operator", outcome="unavailable"}', values: 0+1x8}
      - {series: 'toolway_provider_attempts_total{job="toolway", namespace="good", owner="tenant", outcome="unavailable"}', values: 0+50x8}
    alert_rule_test:
      - {alertname: ToolwaySharedProviderUnavailable, eval_time: 5m}
      - alertname: ToolwaySharedProviderUnavailable
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: bad}
            exp_annotations:
              summary: More than a quarter of the turns at shared providers find them down, silent or overloaded.

  - name: ToolwayInstallFailing
    interval: 1m
    input_series:
      - {series: 'toolway_installs{job="toolway", instance="a", state="failed"}', values: 1x10}
      - {series: 'toolway_installs{job="toolway", instance="b", state="ready"}', values: 1x10}
    alert_rule_test:
      - {alertname: ToolwayInstallFailing, eval_time: 9m}
      - alertname: ToolwayInstallFailing
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job: toolway, instance: a, state: failed}
            exp_annotations:
              summary: a cannot run a template's install. Its log has the cause.
