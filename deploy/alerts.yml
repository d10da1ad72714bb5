# docs/monitoring.md lists these. They assume nothing about job names.
groups:
  - name: carpool
    rules:
      - alert: CarpoolNoWorker
        expr: absent(carpool_ready{part="worker"} == 1)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No worker is ready, so requests wait in Kafka until their deadlines.

      - alert: CarpoolPartitionsUnserved
        expr: min(carpool_unserved_partitions) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} partitions have no worker. Look for one that keeps restarting."

      - alert: CarpoolNotReady
        expr: carpool_ready == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.part }} at {{ $labels.instance }} is not ready. Check Kafka."

      - alert: CarpoolConsumerLag
        expr: carpool_consumer_lag > 10000
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The worker at {{ $labels.instance }} is {{ $value }} records behind. Add workers."

      - alert: CarpoolMemoryPressure
        expr: carpool_memory_pressure > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is at its limit. Raise {{ $labels.part }}.memory_mb or the quota."

      - alert: CarpoolRouteDown
        expr: max by (route) (carpool_route_down) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Calls on the route {{ $labels.route }} keep failing."

      - alert: CarpoolRoutePaused
        expr: max by (route) (carpool_route_paused_seconds) > 300
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "The route {{ $labels.route }} is paused for another {{ $value | humanizeDuration }}."

      - alert: CarpoolProviderThrottling
        expr: |
          sum by (route) (rate(carpool_provider_429_total[5m]))
            / sum by (route) (rate(carpool_provider_calls_total[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of calls on {{ $labels.route }} get 429. Set its rpm or tpm."

      - alert: CarpoolNeedsAnOperator
        expr: |
          sum by (route, code) (
            increase(carpool_request_errors_total{code=~"provider_auth|quota_exhausted|budget_exhausted"}[5m])
          ) > 0
        labels: {severity: critical}
        annotations:
          summary: "Requests on {{ $labels.route }} fail with {{ $labels.code }}, which no retry mends."

      # Requests with no route are left out: those are callers' own mistakes.
      - alert: CarpoolRequestsUnanswered
        expr: |
          sum by (route) (rate(carpool_requests_total{route!="(none)", result=~"error|expired|shed"}[5m]))
            / sum by (route) (rate(carpool_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests on {{ $labels.route }} fail, expire or are shed."

      - alert: CarpoolValidationFailures
        expr: |
          sum by (route) (rate(carpool_validation_failures_total[15m]))
            / sum by (route) (rate(carpool_provider_calls_total[15m])) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of answers on {{ $labels.route }} break their contract."
