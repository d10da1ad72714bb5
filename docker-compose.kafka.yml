# One Kafka node in Docker, in place of the embedded broker:
#
#   docker compose -f docker-compose.kafka.yml up --detach --wait
#
# Its address is 127.0.0.1:9092 from this machine, and kafka:19092 from other Compose services.
# The profiles worker, gateway, prometheus and grafana add the rest: see docs/install.md.
name: carpool

x-carpool: &carpool
  build: .
  init: true
  restart: on-failure
  # Longer than grace_s, so that running calls can finish.
  stop_grace_period: 45s
  env_file:
    - path: .env
      required: false
  volumes:
    - ./deploy/carpool.toml:/etc/carpool/carpool.toml:ro
  depends_on:
    kafka:
      condition: service_healthy

services:
  kafka:
    image: apache/kafka:4.4.0
    ports:
      - "127.0.0.1:9092:9092"
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: HOST://:9092,COMPOSE://:19092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,COMPOSE://kafka:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,COMPOSE:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: COMPOSE
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      # As in transport/broker/server.properties, which gives the reasons.
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_OFFSETS_TOPIC_NUM_PARTITIONS: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_SHARE_COORDINATOR_STATE_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_SHARE_COORDINATOR_STATE_TOPIC_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_GROUP_MIN_SESSION_TIMEOUT_MS: 1000
      KAFKA_LOG_RETENTION_CHECK_INTERVAL_MS: 30000
    volumes:
      - kafka-data:/var/lib/kafka/data
    healthcheck:
      test: /opt/kafka/bin/kafka-topics.sh --bootstrap-server 127.0.0.1:9092 --list
      interval: 10s
      timeout: 20s
      retries: 6

  # No port is published, so that it can be scaled. Its index is disposable.
  worker:
    <<: *carpool
    profiles: [worker]
    command: [worker]
    environment:
      CARPOOL_KAFKA__BOOTSTRAP_SERVERS: kafka:19092
      CARPOOL_PORT: 8401
    expose:
      - "8401"

  gateway:
    <<: *carpool
    profiles: [gateway]
    command: [gateway]
    environment:
      CARPOOL_KAFKA__BOOTSTRAP_SERVERS: kafka:19092
      CARPOOL_PORT: 8400
    ports:
      - "127.0.0.1:8400:8400"

  prometheus:
    image: prom/prometheus:v3.5.0
    profiles: [prometheus, grafana]
    ports:
      - "127.0.0.1:9090:9090"
    volumes:
      - ./deploy/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./deploy/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus-data:/prometheus
    secrets:
      - source: admin_key
        target: /etc/prometheus/admin_key

  grafana:
    image: grafana/grafana:12.1.0
    profiles: [grafana]
    ports:
      - "127.0.0.1:3000:3000"
    volumes:
      - ./deploy/grafana:/etc/grafana/provisioning:ro
      - grafana-data:/var/lib/grafana
    depends_on:
      - prometheus

secrets:
  admin_key:
    environment: CARPOOL_ADMIN_KEY

volumes:
  kafka-data:
  prometheus-data:
  grafana-data:
