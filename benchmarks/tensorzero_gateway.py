"""TensorZero's server, from inside its wheel, on a loopback port of its own choice.

python tensorzero_gateway.py CONFIG
"""

import signal
import sys

from tensorzero import _start_http_gateway

if __name__ == "__main__":
    stores = dict.fromkeys(("clickhouse_url", "postgres_url", "valkey_url"))
    gateway = _start_http_gateway(config_file=sys.argv[1], async_setup=False, **stores)
    signal.pause()
