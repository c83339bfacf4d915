"""Checks a broker with Paho clients of MQTT 3.1.1 and 5. Usage: check_broker.py PORT"""

import itertools
import queue
import socket
import sys
import time
from typing import Any

import paho.mqtt.client as mqtt
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode
from paho.mqtt.subscribeoptions import SubscribeOptions

PORT = int(sys.argv[1])
TIMEOUT_SECONDS = 60
V3 = mqtt.MQTTv311
V5 = mqtt.MQTTv5


def build_properties(packet_type: int, **values: object) -> Properties:
    packet_properties = Properties(packet_type)
    for name, value in values.items():
        setattr(packet_properties, name, value)
    return packet_properties


class Client:
    """A synchronous MQTT client: each method waits for the broker's response."""

    def __init__(
        self, version: Any, client_id: str = "", session_expiry: int = 0, will: Any = None, **options: Any
    ) -> None:
        session_options = {"clean_session": session_expiry == 0} if version == V3 else {}
        self.paho = mqtt.Client(
            CallbackAPIVersion.VERSION2,
            client_id,
            protocol=version,
            reconnect_on_failure=False,
            **session_options,
        )
        self.responses: queue.Queue[Any] = queue.Queue()
        self.messages: queue.Queue[mqtt.MQTTMessage] = queue.Queue()
        self.paho.on_connect = self.paho.on_subscribe = self.paho.on_unsubscribe = self.on_response
        self.paho.on_disconnect = self.on_response
        self.paho.on_message = lambda _client, _userdata, message: self.messages.put(message)
        if will:
            self.paho.will_set(*will)
        if version == V5:
            connect_properties = build_properties(
                PacketTypes.CONNECT, SessionExpiryInterval=session_expiry, **options
            )
            self.paho.connect(
                "127.0.0.1", PORT, clean_start=session_expiry == 0, properties=connect_properties
            )
        else:
            self.paho.connect("127.0.0.1", PORT, keepalive=0)
        self.paho.loop_start()
        flags, reason, self.connack_properties = self.wait_for_response()
        assert not reason.is_failure, reason
        self.session_present = flags.session_present

    def on_response(self, _client: object, _userdata: object, *response: object) -> None:
        self.responses.put(response)

    def wait_for_response(self) -> Any:
        return self.responses.get(timeout=TIMEOUT_SECONDS)

    def subscribe(self, *arguments: Any, **options: Any) -> "Client":
        self.paho.subscribe(*arguments, **options)
        assert not any(reason.is_failure for reason in self.wait_for_response()[1])
        return self

    def publish(self, topic: str, payload: str, qos: int = 1, **options: Any) -> None:
        self.paho.publish(topic, payload, qos, **options).wait_for_publish(TIMEOUT_SECONDS)

    def receive_message(self) -> mqtt.MQTTMessage:
        return self.messages.get(timeout=TIMEOUT_SECONDS)

    def drain_messages(self) -> list[tuple[str, str, int, bool]]:
        """Returns (topic, payload, QoS, retain) of each pending message. A marker message ends the list."""
        self.subscribe("$marker", 2).publish("$marker", "", 2)
        preceding_messages = itertools.takewhile(
            lambda message: message.topic != "$marker", iter(self.receive_message, None)
        )
        messages = sorted(
            (message.topic, message.payload.decode(), message.qos, message.retain)
            for message in preceding_messages
        )
        self.paho.unsubscribe("$marker")
        self.wait_for_response()
        return messages

    def disconnect(self, **options: Any) -> None:
        self.paho.disconnect(**options)
        self.wait_for_response()

    def drop_connection(self) -> None:
        self.paho.socket().shutdown(socket.SHUT_RDWR)
        self.wait_for_response()


def check_delivery_uses_the_lower_qos(version: Any, peer_version: Any) -> None:
    for granted_qos in range(3):
        subscriber = Client(version).subscribe("qos/+", granted_qos)
        publisher = Client(peer_version)
        for qos in range(3):
            publisher.publish(f"qos/{qos}", "x", qos)
        assert subscriber.drain_messages() == [
            (f"qos/{qos}", "x", min(qos, granted_qos), False) for qos in range(3)
        ]
        subscriber.disconnect()


def check_retained_messages_persist_until_cleared(version: Any, peer_version: Any) -> None:
    publisher = Client(peer_version)
    for payload in ["old", "new", ""]:
        for qos in range(3):
            publisher.publish(f"retained/{qos}", payload, qos, retain=True)
        expected = [(f"retained/{qos}", payload, qos, True) for qos in range(3) if payload]
        assert Client(version).subscribe("retained/+", 2).drain_messages() == expected


def check_persistent_session_queues_while_disconnected(version: Any, peer_version: Any) -> None:
    client_id = f"persistent-{version}-{peer_version}"
    Client(version, client_id, session_expiry=600).subscribe("queued/+", 2).disconnect()
    publisher = Client(peer_version)
    for qos in [1, 2]:
        publisher.publish(f"queued/{qos}", "x", qos)
    resumed_client = Client(version, client_id, session_expiry=600)
    assert resumed_client.session_present and resumed_client.drain_messages() == [
        ("queued/1", "x", 1, False),
        ("queued/2", "x", 2, False),
    ]
    clean_client = Client(version, client_id)
    # The broker disconnects the client whose session was taken over.
    resumed_client.wait_for_response()
    publisher.publish("queued/1", "x")
    assert not clean_client.session_present and clean_client.drain_messages() == []


def check_will_is_published_only_without_disconnect(version: Any, peer_version: Any) -> None:
    subscriber = Client(peer_version).subscribe("will/+", 2)
    Client(version, will=("will/graceful", "offline", 1)).disconnect()
    Client(version, will=("will/abrupt", "offline", 1)).drop_connection()
    assert subscriber.receive_message().topic == "will/abrupt" and subscriber.drain_messages() == []


def check_filter_overlap_unsubscribe_and_dollar_topics(version: Any, peer_version: Any) -> None:
    subscriber = Client(version).subscribe([("+/deep", 2), ("over/+", 1), ("unsubscribed", 0)])
    publisher = Client(peer_version)
    subscriber.paho.unsubscribe("unsubscribed")
    subscriber.wait_for_response()
    for topic in ["over/deep", "$over/deep", "unsubscribed", "/deep"]:
        publisher.publish(topic, "x", 2)
    assert {message for message in subscriber.drain_messages() if message[2] != 1} == {
        ("/deep", "x", 2, False),
        ("over/deep", "x", 2, False),
    }


def check_v5_properties_and_subscription_options() -> None:
    v3_subscriber = Client(V3).subscribe("five/a", 1)
    v5_subscriber = Client(V5).subscribe(
        "five/a", 1, properties=build_properties(PacketTypes.SUBSCRIBE, SubscriptionIdentifier=7)
    )
    limited_subscriber = Client(V5, MaximumPacketSize=100, ReceiveMaximum=1).subscribe("five/+", 1)
    publisher = Client(V5).subscribe("five/a", options=SubscribeOptions(qos=1, noLocal=True))
    assert publisher.connack_properties.AssignedClientIdentifier
    sent_properties = {
        "ResponseTopic": "r",
        "CorrelationData": b"\0",
        "ContentType": "c",
        "UserProperty": [("k", "v")],
    }
    publisher.publish(
        "five/a", "x" * 200, properties=build_properties(PacketTypes.PUBLISH, **sent_properties)
    )
    publisher.publish("five/b", "x")
    received_properties = v5_subscriber.receive_message().properties
    assert {
        name: getattr(received_properties, name) for name in sent_properties
    } == sent_properties and received_properties.SubscriptionIdentifier == [7]
    assert (
        len(v3_subscriber.receive_message().payload) == 200
        and publisher.drain_messages() == []
        and limited_subscriber.receive_message().topic == "five/b"
    )

    publisher.publish("option", "1", retain=True)
    option_subscriber = Client(V5).subscribe(
        "option", options=SubscribeOptions(qos=1, retainAsPublished=True, retainHandling=2)
    )
    publisher.publish("option", "2", retain=True)
    assert option_subscriber.drain_messages() == [("option", "2", 1, True)]


def check_v5_expiry_intervals_and_will_delay() -> None:
    subscriber = Client(V5).subscribe("late/+", 1)
    Client(V5, will=("late/requested", "x", 1)).disconnect(
        reasoncode=ReasonCode(PacketTypes.DISCONNECT, identifier=4)
    )
    assert subscriber.receive_message().topic == "late/requested"
    for client_id, session_expiry in [("short_expiry", 1), ("long_expiry", 600)]:
        Client(V5, client_id, session_expiry).subscribe("ttl/+", 1).disconnect()
    for seconds in [1, 600]:
        subscriber.publish(
            f"ttl/{seconds}",
            "x",
            properties=build_properties(PacketTypes.PUBLISH, MessageExpiryInterval=seconds),
        )
    for client_id, delay in [("reconnects", 300), ("stays_offline", 1)]:
        will = (
            f"late/{client_id}",
            "x",
            1,
            False,
            build_properties(PacketTypes.WILLMESSAGE, WillDelayInterval=delay),
        )
        Client(V5, client_id, 600, will).drop_connection()
    Client(V5, "reconnects", 600).disconnect()
    assert subscriber.receive_message().topic == "late/stays_offline"
    # The expiry intervals of 1 s must elapse. Polling is impossible: a connection would renew the session.
    time.sleep(3)
    assert not Client(V5, "short_expiry", 1).session_present and subscriber.drain_messages() == []
    queued_message = Client(V5, "long_expiry", 600).receive_message()
    assert queued_message.topic == "ttl/600" and queued_message.properties.MessageExpiryInterval < 600


for versions in itertools.product([V3, V5], repeat=2):
    check_delivery_uses_the_lower_qos(*versions)
    check_retained_messages_persist_until_cleared(*versions)
    check_persistent_session_queues_while_disconnected(*versions)
    check_will_is_published_only_without_disconnect(*versions)
    check_filter_overlap_unsubscribe_and_dollar_topics(*versions)
check_v5_properties_and_subscription_options()
check_v5_expiry_intervals_and_will_delay()
print("all checks passed")
