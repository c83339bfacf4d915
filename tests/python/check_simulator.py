"""Drives the simulated brickd with Tinkerforge's own bindings, which share no code with it.

Usage: check_simulator.py PORT

The simulated office must have all bricklets, the secret "sesame", and an accelerated clock.
"""

import queue
import sys
import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any

from tinkerforge.device_factory import create_device
from tinkerforge.ip_connection import Error, IPConnection

TIMEOUT_SECONDS = 60
DEVICE_COUNT = 27
PROXIMITY_BIT = 1 << 12
NOMINAL_VALUES = {
    "Humidity Bricklet 2.0": {"humidity": [4150], "temperature": [2130]},
    "Ambient Light Bricklet 3.0": {"illuminance": [45_000]},
    "Barometer Bricklet 2.0": {"air_pressure": [1_003_250], "altitude": [83_500], "temperature": [2210]},
    "Air Quality Bricklet": {"all_values": [57, 3, 2180, 4220, 100_330]},
    "CO2 Bricklet 2.0": {"all_values": [640, 2240, 3980]},
    "Particulate Matter Bricklet": {
        "pm_concentration": [11, 14, 19],
        "pm_count": [1800, 520, 90, 30, 20, 10],
    },
    "Industrial PTC Bricklet": {"temperature": [-1850]},
    "PTC Bricklet 2.0": {"temperature": [-1850]},
    "Thermocouple Bricklet 2.0": {"temperature": [18_025]},
    "Voltage/Current Bricklet 2.0": {"current": [-1500], "voltage": [12_100], "power": [18_150]},
    "Energy Monitor Bricklet": {"energy_data": [23_010, 215, 123_456, 47_000, 49_470, -15_440, 950, 4999]},
    "Distance IR Bricklet 2.0": {"distance": [420]},
    "Distance US Bricklet 2.0": {"distance": [2350]},
    "Load Cell Bricklet 2.0": {"weight": [1250]},
    "Accelerometer Bricklet 2.0": {"acceleration": [120, -340, 9990]},
}


def record_callbacks(device: Any, callback_id: int) -> queue.Queue[tuple[Any, ...]]:
    callbacks: queue.Queue[tuple[Any, ...]] = queue.Queue()
    device.register_callback(callback_id, lambda *values: callbacks.put(values))
    return callbacks


def take_first_values(callbacks: queue.Queue[tuple[Any, ...]], count: int) -> list[Any]:
    return [callbacks.get(timeout=TIMEOUT_SECONDS)[0] for _ in range(count)]


def check_stream(device: Any, quantity: str, minimum: int, maximum: int) -> None:
    """Checks that callbacks start only once configured, and report only changed values within the range."""
    callbacks = record_callbacks(device, getattr(device, f"CALLBACK_{quantity.upper()}"))
    assert minimum <= getattr(device, f"get_{quantity}")() <= maximum
    # The absence of a callback has no condition to wait for.
    time.sleep(0.1)
    assert callbacks.empty()
    if hasattr(device, f"set_{quantity}_callback_period"):
        getattr(device, f"set_{quantity}_callback_period")(100)
        assert getattr(device, f"get_{quantity}_callback_period")() == 100
    else:
        configure = getattr(device, f"set_{quantity}_callback_configuration")
        configure(100, True, ">", maximum, 0)
        time.sleep(0.1)
        assert callbacks.empty()
        configure(100, True, "i", minimum, maximum)
        configuration = getattr(device, f"get_{quantity}_callback_configuration")()
        assert tuple(configuration) == (100, True, "i", minimum, maximum)
    values = take_first_values(callbacks, 5)
    assert all(minimum <= value <= maximum for value in values), values
    assert all(previous != current for previous, current in pairwise(values)), values


def check_motion(device: Any) -> None:
    transitions: queue.Queue[tuple[Any, ...]] = queue.Queue()
    device.register_callback(device.CALLBACK_MOTION_DETECTED, lambda: transitions.put((1,)))
    device.register_callback(device.CALLBACK_DETECTION_CYCLE_ENDED, lambda: transitions.put((0,)))
    assert device.get_motion_detected() in (0, 1)
    assert take_first_values(transitions, 5)[1:] in ([1, 0, 1, 0], [0, 1, 0, 1])


def check_touch(device: Any, to_bitmask: Callable[[Any], int]) -> None:
    """The office uses electrodes 0 to 2, and the coffee machine is approached before it is touched."""
    callbacks = record_callbacks(device, device.CALLBACK_TOUCH_STATE)
    if hasattr(device, "set_touch_state_callback_configuration"):
        device.set_touch_state_callback_configuration(10, True)
        assert tuple(device.get_touch_state_callback_configuration()) == (10, True)
    mask = to_bitmask(device.get_touch_state())
    while mask != PROXIMITY_BIT | 1:
        assert mask & ~(PROXIMITY_BIT | 0b111) == 0, mask
        mask = to_bitmask(take_first_values(callbacks, 1)[0])


def check_payload_layout(device: Any, quantity: str, nominal_values: list[int], *channel: int) -> None:
    """Checks that the getter and the callback return `nominal_values`. The first value has noise of ±3."""
    callbacks = record_callbacks(device, getattr(device, f"CALLBACK_{quantity.upper()}"))
    configure = getattr(device, f"set_{quantity}_callback_configuration")
    settings = (100, True, "x", 0, 0)[: configure.__code__.co_argcount - 1 - len(channel)]
    configure(*channel, *settings)
    assert tuple(getattr(device, f"get_{quantity}_callback_configuration")(*channel)) == settings
    getter_result = getattr(device, f"get_{quantity}")(*channel)
    callback_values = callbacks.get(timeout=TIMEOUT_SECONDS)
    # A callback of the previously checked channel may still be in flight.
    while callback_values[: len(channel)] != channel:
        callback_values = callbacks.get(timeout=TIMEOUT_SECONDS)
    configure(*channel, 0, *settings[1:])
    for values in [
        list(getter_result) if isinstance(getter_result, tuple) else [getter_result],
        list(callback_values[len(channel) :]),
    ]:
        assert abs(values[0] - nominal_values[0]) <= 3 and values[1:] == nominal_values[1:], (
            quantity,
            values,
        )


def check_remaining_bricklets(devices: dict[str, Any]) -> None:
    for name, quantities in NOMINAL_VALUES.items():
        for quantity, nominal_values in quantities.items():
            check_payload_layout(devices[name], quantity, nominal_values)
    for channel, current in enumerate([12_000_000, 4_500_000]):
        check_payload_layout(devices["Industrial Dual 0-20mA Bricklet 2.0"], "current", [current], channel)
    inputs = devices["Industrial Digital In 4 Bricklet 2.0"]
    callbacks = record_callbacks(inputs, inputs.CALLBACK_ALL_VALUE)
    inputs.set_all_value_callback_configuration(10, True)
    only_channel_0 = (True, False, False, False)
    assert callbacks.get(timeout=TIMEOUT_SECONDS) == (only_channel_0, only_channel_0) and not any(
        inputs.get_value()[1:]
    )
    for probe in [devices["Industrial PTC Bricklet"], devices["PTC Bricklet 2.0"]]:
        probe.set_sensor_connected_callback_configuration(True)
        assert probe.is_sensor_connected() and probe.get_sensor_connected_callback_configuration()
    assert tuple(devices["Thermocouple Bricklet 2.0"].get_error_state()) == (False, False)
    assert devices["Particulate Matter Bricklet"].get_enable()
    light = devices["Ambient Light Bricklet 3.0"]
    assert light.get_configuration().illuminance_range == light.ILLUMINANCE_RANGE_8000LUX
    assert devices["Motion Detector Bricklet 2.0"].get_sensitivity() == 50
    for panel in [devices["Multi Touch Bricklet"], devices["Multi Touch Bricklet 2.0"]]:
        panel.set_response_expected_all(True)
        panel.set_electrode_sensitivity(99)
        panel.recalibrate()
        assert panel.get_electrode_sensitivity() == 99


def main(port: int) -> None:
    connection = IPConnection()
    # The default of 2.5 s is too short for a loaded machine.
    connection.set_timeout(TIMEOUT_SECONDS)
    connection.connect("127.0.0.1", port)
    connection.authenticate("sesame")
    enumerations = record_callbacks(connection, IPConnection.CALLBACK_ENUMERATE)
    connection.enumerate()
    devices = {}
    for _ in range(DEVICE_COUNT):
        uid, parent, position, hardware, firmware, identifier, enumeration_type = enumerations.get(
            timeout=TIMEOUT_SECONDS
        )
        device = create_device(identifier, uid, connection)
        assert enumeration_type == IPConnection.ENUMERATION_TYPE_AVAILABLE
        assert tuple(device.get_identity()) == (uid, parent, position, hardware, firmware, identifier)
        devices[device.DEVICE_DISPLAY_NAME] = device

    check_stream(devices["Temperature Bricklet"], "temperature", 1800, 2500)
    check_stream(devices["Temperature Bricklet 2.0"], "temperature", -4500, 2500)
    check_stream(devices["Sound Intensity Bricklet"], "intensity", 0, 4095)
    check_stream(devices["Sound Pressure Level Bricklet"], "decibel", 0, 1200)
    check_motion(devices["Motion Detector Bricklet"])
    check_motion(devices["Motion Detector Bricklet 2.0"])
    check_touch(devices["Multi Touch Bricklet"], int)
    check_touch(
        devices["Multi Touch Bricklet 2.0"],
        lambda state: sum(is_touched << bit for bit, is_touched in enumerate(state)),
    )
    check_remaining_bricklets(devices)
    try:
        devices["Master Brick"].get_stack_voltage()
    except Error as error:
        assert error.value == Error.NOT_SUPPORTED
        print("all checks passed")
    connection.disconnect()


if __name__ == "__main__":
    main(int(sys.argv[1]))
