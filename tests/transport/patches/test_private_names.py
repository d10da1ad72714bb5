"""Faust's and aiokafka's undocumented names that Carpool reads, calls or overrides.

An override of a method that has gone is silently never called. So after an upgrade, a failure here
names what to mend in `transport/patches/` or `streams/runtime/faust_adapter/`.
"""

import ast
import inspect
import re
from pathlib import Path
from pkgutil import resolve_name

import pytest

ROOT = Path(__file__).parents[3]
FOLDERS = ("transport/patches", "streams/runtime/faust_adapter")
DRIVER = "faust.transport.drivers.aiokafka"
NAMES = {
    "aiokafka:AIOKafkaClient": "_conns _get_conn _on_connection_closed _sasl_plain_password"
    " _wait_on_metadata"
    " add_topic bootstrap cluster fetch_all_metadata send set_topics",
    "aiokafka:AIOKafkaConsumer": "_client _coordinator _fetcher",
    "aiokafka:AIOKafkaProducer": "_sender _txn_manager client",
    "aiokafka.admin:AIOKafkaAdminClient": "_client",
    "aiokafka.cluster:ClusterMetadata": "add_listener leader_for_partition partitions_for_topic",
    "aiokafka.conn": "collect_hosts create_conn",
    "aiokafka.conn:AIOKafkaConnection": "_next_correlation_id _request_timeout _requests _versions"
    " _writer close send",
    "aiokafka.conn:CloseReason": "CONNECTION_BROKEN CONNECTION_TIMEOUT IDLE_DROP OUT_OF_SYNC"
    " SHUTDOWN",
    "aiokafka.conn:OAuthAuthenticator": "step",
    "aiokafka.consumer.fetcher:Fetcher": "_fetch_task _pending_tasks",
    "aiokafka.consumer.group_coordinator:GroupCoordinator": "_coordination_task check_errors"
    " fetch_committed_offsets generation request_rejoin",
    "aiokafka.producer.sender:Sender": "sender_task",
    "aiokafka.producer.transaction_manager:TransactionManager": "producer_epoch producer_id",
    "aiokafka.protocol.transaction": "InitProducerIdRequest",
    "aiokafka.record.control_record": "ABORT_MARKER ControlRecord",
    "aiokafka.record.default_records": "_DefaultRecordBatchPy DefaultRecordBatchBuilder",
    "aiokafka.record.default_records:_DefaultRecordBatchPy": "_buffer",
    "aiokafka.record.memory_records:MemoryRecords": "has_next next_batch",
    "aiokafka.record.util": "calc_crc32c decode_varint encode_varint",
    "faust:App": "_on_partitions_assigned _on_partitions_revoked _on_rebalance_when_stopped",
    "faust:App.BootStrategy": "enable_kafka_producer",
    "faust.stores.memory:Store": "_key_partition data",
    "faust.tables.manager:TableManager": "_recovery _update_channels on_start",
    "faust.tables.recovery:Recovery": "_seek_offsets active_highwaters on_recovery_completed",
    f"{DRIVER}:AIOKafkaConsumerThread": "_consumer _create_consumer _create_worker_consumer Worker"
    " on_partitions_assigned on_partitions_revoked on_start parent_loop thread_loop",
    f"{DRIVER}:Consumer": "_drain_messages _new_consumer_thread _thread earliest_offsets highwaters"
    " seek_to_committed verify_all_partitions_active verify_recovery_event_path",
    f"{DRIVER}:Transport": "create_consumer",
}


def has(owner, name):
    """Whether a module or class has the attribute, or the class gives it to its instances."""
    if hasattr(owner, name):
        return True
    bases = getattr(owner, "__mro__", ())
    sources = (inspect.getsource(base) for base in bases if base.__module__ != "builtins")
    return any(re.search(rf"self\.{name}(: .+)? = ", source) for source in sources)


@pytest.mark.parametrize("path", NAMES)
def test_an_upgrade_has_not_moved_a_name_that_we_rely_on(path):
    owner = resolve_name(path)
    missing = [name for name in NAMES[path].split() if not has(owner, name)]
    assert not missing, f"{path} no longer has {', '.join(missing)}"


def private_names_in(folder):
    """The private attributes that code in the folder takes from any object but `self`."""
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            private = isinstance(node, ast.Attribute) and re.match("_[^_]", node.attr)
            if private and ast.unparse(node.value) != "self":
                yield node.attr


@pytest.mark.parametrize("folder", FOLDERS)
def test_the_list_has_every_private_attribute_that_is_used(folder):
    listed = {name for names in NAMES.values() for name in names.split()}
    assert set(private_names_in(folder)) - listed == set()
