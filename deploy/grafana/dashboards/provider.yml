apiVersion: 1
providers:
  - name: Carpool
    type: file
    options:
      path: /etc/grafana/provisioning/dashboards
