"""Where Carpool's parts listen by default. `carpool --help` loads this, so it imports nothing."""

LOOPBACK = "127.0.0.1"
GATEWAY_PORT = 8400
WORKER_PORT = 8401
KAFKA_PORT = 9092
