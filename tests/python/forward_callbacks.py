"""Publishes each bricklet callback as an MQTT message: the baseline for the resource usage of an edge.

Usage: forward_callbacks.py BRICKD_PORT MQTT_PORT
"""

import json
import signal
import sys
import time

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion
from tinkerforge.bricklet_sound_intensity import BrickletSoundIntensity
from tinkerforge.bricklet_temperature import BrickletTemperature
from tinkerforge.ip_connection import IPConnection

client = Client(CallbackAPIVersion.VERSION2)
client.connect("127.0.0.1", int(sys.argv[2]))
client.loop_start()


def publish_reading(topic: str, value: int) -> None:
    client.publish(topic, json.dumps({"time": time.time(), "value": value}))


connection = IPConnection()
connection.connect("127.0.0.1", int(sys.argv[1]))
sound = BrickletSoundIntensity("Snd", connection)
temperature = BrickletTemperature("Tmp", connection)
sound.register_callback(sound.CALLBACK_INTENSITY, lambda value: publish_reading("script/sound", value))
temperature.register_callback(
    temperature.CALLBACK_TEMPERATURE, lambda value: publish_reading("script/temperature", value)
)
sound.set_intensity_callback_period(100)
temperature.set_temperature_callback_period(100)
signal.pause()
