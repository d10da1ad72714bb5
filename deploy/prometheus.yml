# For the Compose file, whose DNS gives one address for each replica of a service.
global:
  scrape_interval: 10s
  evaluation_interval: 10s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: carpool-worker
    dns_sd_configs:
      - {names: [worker], type: A, port: 8401, refresh_interval: 10s}
  - job_name: carpool-gateway
    dns_sd_configs:
      - {names: [gateway], type: A, port: 8400, refresh_interval: 10s}
