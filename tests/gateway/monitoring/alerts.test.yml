# For `promtool test rules`: an hour of health raises nothing, and an hour of trouble everything.
rule_files: [../../deploy/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'carpool_ready{part="worker"}', values: 1x60 0x60}
      - {series: carpool_unserved_partitions, values: 0x30 16 0x28 16x60}
      - {series: carpool_consumer_lag, values: 50x60 50000x60}
      - {series: 'carpool_memory_pressure{part="worker"}', values: 0.5x60 1x60}
      - {series: 'carpool_route_down{route="main"}', values: 0x60 1x60}
      - {series: 'carpool_route_paused_seconds{route="main"}', values: 60x60 3000x60}
      - {series: 'carpool_provider_calls_total{route="main"}', values: 0+100x121}
      - {series: 'carpool_provider_429_total{route="main"}', values: 0+1x60 60+50x60}
      - {series: 'carpool_validation_failures_total{route="main"}', values: 0+1x60 60+20x60}
      - {series: 'carpool_requests_total{route="main", result="cached"}', values: 0+100x121}
      - {series: 'carpool_requests_total{route="main", result="expired"}', values: 0+1x60 60+20x60}
      - {series: 'carpool_requests_total{route="(none)", result="error"}', values: 0+100x121}
      - series: 'carpool_request_errors_total{route="main", code="provider_auth"}'
        values: 0x60 0+1x60
    promql_expr_test:
      - expr: max_over_time(ALERTS{alertstate="firing"}[1h])
        eval_time: 1h
        exp_samples: []
      - expr: count(ALERTS{alertstate="firing"})
        eval_time: 2h
        exp_samples: [{labels: "{}", value: 11}]
