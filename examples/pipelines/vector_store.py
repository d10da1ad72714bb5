"""Edits and deletes documents on `docs`, and keeps LanceDB in step with `docs.vectors`."""

import asyncio
import json
import os
from pathlib import Path

import lancedb
import pyarrow as pa
from aiokafka import TopicPartition

from carpool.transport.topic_admin import create_topic, partition_counts
from carpool.workflows.running.config import data_folder, load_settings
from carpool.workflows.running.parts import kafka

CHANGES = [
    [("refunds", "Refunds take 30 days."), ("hours", "We open at nine."), ("fax", "Fax us.")],
    [("refunds", "Refunds take 14 days."), ("refunds", "Refunds take 5 days."), ("fax", None)],
]


class Store:
    """The whole sink: a record replaces its key's row, and a tombstone deletes it."""

    def __init__(self):
        self.db, self.table = lancedb.connect("vectors"), None

    def apply(self, record):
        key = record.key.decode()
        if record.value is None:
            if self.table is not None:
                self.table.delete("id = '{}'".format(key.replace("'", "''")))
            return
        document = json.loads(record.value)
        row = {"id": key, "text": document["text"], "vector": document["embedding"]}
        if self.table is None:
            vector = pa.list_(pa.float32(), len(row["vector"]))
            schema = pa.schema({"id": pa.string(), "text": pa.string(), "vector": vector})
            self.table = self.db.create_table("docs", schema=schema, exist_ok=True)
        upsert = self.table.merge_insert("id").when_matched_update_all()
        upsert.when_not_matched_insert_all().execute([row])

    def texts(self):
        rows = [] if self.table is None else self.table.to_arrow().to_pylist()
        return {row["id"]: row["text"] for row in rows}


def path_in(variable):
    return Path(os.environ[variable]) if variable in os.environ else None


async def main():
    # Carpool's connection is used only because it can log in to the embedded broker.
    settings = load_settings(path_in("CARPOOL_CONFIG"))
    pipeline = settings.pipelines["docs"]
    async with kafka(settings, data_folder(path_in("CARPOOL_DATA_DIR"))) as parts:
        connection = parts.connection
        async with connection.admin() as admin:
            await create_topic(
                connection, admin, pipeline.from_topic, 1, {"cleanup.policy": "compact"}
            )
            while not (await partition_counts(admin)).get(pipeline.to_topic):
                await asyncio.sleep(0.2)
        producer, consumer = await connection.producer(), await connection.consumer()
        consumer.assign([TopicPartition(pipeline.to_topic, 0)])
        store, wanted = Store(), {}
        for changes in CHANGES:
            for key, text in changes:
                value = text and json.dumps({"text": text}).encode()
                await producer.send_and_wait(pipeline.from_topic, value, key.encode())
                wanted[key] = text
            while store.texts() != {key: text for key, text in wanted.items() if text}:
                store.apply(await consumer.getone())
            print("The store has", json.dumps(store.texts(), sort_keys=True))
        await producer.stop()
        await consumer.stop()


asyncio.run(main())
