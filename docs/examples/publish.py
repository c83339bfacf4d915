"""Stores one sample in Tidemill. Usage: publish.py SITE/DEVICE/METRIC VALUE [PORT]"""

import secrets
import sys
import threading
import time

import paho.mqtt.client as mqtt
from paho.mqtt.enums import CallbackAPIVersion
from tidemill.v1.batch_pb2 import Ack, Batch

series = sys.argv[1]
value = float(sys.argv[2])
source = series.split("/")[0] + "/script"
now_ms = time.time_ns() // 1_000_000
batch = Batch(version=1, accepted_ms=now_ms, outbox=secrets.randbits(63) + 1, sequence=1)
batch.streams.add(series=series, unit="°C", time_deltas_ms=[now_ms], values=[value])
acknowledged = threading.Event()


def on_ack(_client: mqtt.Client, _userdata: object, message: mqtt.MQTTMessage) -> None:
    ack = Ack.FromString(bytes(message.payload))
    if ack.outbox == batch.outbox and batch.sequence in ack.sequences:
        acknowledged.set()


client = mqtt.Client(CallbackAPIVersion.VERSION2)
client.on_connect = lambda client, *_: client.subscribe(f"tidemill/v1/ack/{source}")
client.on_message = on_ack
client.connect("127.0.0.1", int(sys.argv[3]) if len(sys.argv) > 3 else 1883)
client.loop_start()

# Only a writer's ack confirms that the batch is stored. Writers ignore duplicates, so resending is safe.
while not acknowledged.is_set():
    client.publish(f"tidemill/v1/stream/{source}", batch.SerializeToString(), qos=1)
    acknowledged.wait(timeout=2)
print("stored")
