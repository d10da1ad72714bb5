# Workers and gateways share these settings. docs/deploying.md says how to make the two Secrets.
apiVersion: v1
kind: ConfigMap
metadata:
  name: carpool
data:
  carpool.toml: |
    grace_s = 30

    [kafka]
    bootstrap_servers = "kafka:9092"

    [routes.openai]
    base_url = "https://api.openai.com/v1"
    api_key_file = "/run/secrets/providers/openai"

    [tenants.default]
    api_key_file = "/run/secrets/callers/default"

    [gateway]
    admin_key_file = "/run/secrets/callers/admin"
