# The same job as Carpool's pipeline, batched, cached and rate-limited by hand.
http:
  address: 127.0.0.1:${PORT}
input:
  kafka_franz:
    seed_brokers: ["${KAFKA}"]
    topics: ["${SOURCE}"]
    consumer_group: ${SOURCE}-bento
    start_from_oldest: true
    batching: { count: 128, period: 100ms }
pipeline:
  threads: 8
  processors:
    - branch:
        processors:
          - cache: { resource: vectors, operator: get, key: "${! this.text }" }
        result_map: root.embedding = this
    - catch: []
    - branch:
        request_map: 'root = if this.exists("embedding") { deleted() } else { this }'
        processors:
          - archive: { format: json_array }
          - mapping: 'root = {"model": "sim-embed", "input": this.map_each(row -> row.text)}'
          - http:
              url: ${PROVIDER}/v1/embeddings
              verb: POST
              headers: { Content-Type: application/json }
              rate_limit: quota
              timeout: 60s
              retries: 20
              retry_period: 100ms
          - mapping: root = this.data.map_each(row -> row.embedding)
          - unarchive: { format: json_array }
        result_map: |
          root.embedding = this
          meta fresh = "yes"
    - switch:
        - check: '@fresh == "yes"'
          processors:
            - cache: { resource: vectors, operator: set, key: "${! this.text }", value: "${! this.embedding }" }
output:
  kafka_franz:
    seed_brokers: ["${KAFKA}"]
    topic: ${SINK}
    key: ${! @kafka_key }
    compression: none
    max_in_flight: 16
cache_resources:
  - { label: vectors, memory: { default_ttl: 1h } }
rate_limit_resources:
  - { label: quota, local: { count: 20, interval: 1s } }
