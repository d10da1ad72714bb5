from aiokafka.protocol.produce import ProduceRequest_v6, ProduceRequest_v7

from carpool.transport.patches import producing


def test_a_produce_request_has_the_bytes_that_aiokafka_would_give_it():
    producing.install()
    topics = [("tópic", [(0, b"one"), (7, bytearray(b"\0" * 300))]), ("empty", [])]
    for transaction in (None, "name"):
        fields = transaction, -1, 15_000, topics
        assert ProduceRequest_v7(*fields).encode() == ProduceRequest_v6(*fields).encode()
    assert ProduceRequest_v7.encode is producing.encode is not ProduceRequest_v6.encode
