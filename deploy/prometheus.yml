# For the Compose file, whose DNS gives one address for each replica of a service.
global:
  scrape_interval: 10s
  evaluation_interval: 10s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: carpool-worker
    # With tenant keys, metrics want the admin key. Compose puts it in this file.
    authorization: {credentials_file: admin_key}
    dns_sd_configs:
      - {names: [worker], type: A, port: 8401, refresh_interval: 10s}
  - job_name: carpool-gateway
    authorization: {credentials_file: admin_key}
    dns_sd_configs:
      - {names: [gateway], type: A, port: 8400, refresh_interval: 10s}
