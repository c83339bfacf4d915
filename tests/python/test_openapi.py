"""Validates responses against the OpenAPI document, on a server that has data for every route."""

import json
from typing import Any
from urllib.request import Request

from check_openapi import assert_mutations_are_invalid, build_validator, check_get_routes
from pipeline import Pipeline
from support import MINUTE_MS, TIMEOUT_SECONDS, URL_OPENER, get_now_ms, wait_until

CONFIG = """
[[series]]
match = "h"
labels = { floor = "1" }

[[series]]
match = "h/*/t"
bins = true
fleet = true

[[alert]]
name = "motion"
match = "h"
open = "0s"
"""


def test_every_get_route_returns_data_that_matches_its_schema(pipeline: Pipeline) -> None:
    pipeline.start_services(CONFIG)
    start_ms = (get_now_ms() // MINUTE_MS - 2) * MINUTE_MS
    client = pipeline.connect_mqtt_client()
    for offset_ms, temperature, motion in [(0, 10, "on"), (10_000, 12, "off")]:
        client.publish("tidemill/in/h/1", {"time": start_ms + offset_ms, "t": temperature, "motion": motion})
    client.publish("tidemill/in/h/1", {"t": 11, "motion": "on"})
    client.publish("tidemill/in/h/1", "<not JSON>")
    wait_until("an alert", lambda: pipeline.get_json("alerts"))
    wait_until("a rejection", lambda: pipeline.get_json("rejects"))
    wait_until("a fleet group", lambda: pipeline.get_json("fleet"))
    wait_until("3 samples", lambda: len(pipeline.get_json("samples", {"series": "h/1/t"})["time"]) == 3)
    document = check_get_routes(pipeline.http_port, start_ms)

    # Strictness also applies to nested objects.
    report = pipeline.get_json("report", {"match": "h/1/t", "from": start_ms, "above": 9})
    validator = build_validator(document, "/api/v1/report")
    validator.validate(report)
    report["series"][0]["entries"][0]["undeclared"] = 1
    assert not validator.is_valid(report)


def test_every_post_and_delete_route_matches_its_schema(pipeline: Pipeline) -> None:
    password = pipeline.run_command("user", "add", "ada", "--role", "admin").split()[-1]
    pipeline.start_services()
    unchecked_operations = set()
    headers = {"Content-Type": "application/json"}

    def send_request(method: str, url_path: str, body: object = None) -> Any:
        data = json.dumps(body).encode() if body else None
        request = Request(pipeline.api_url + url_path, data, headers, method=method.upper())
        with URL_OPENER.open(request, timeout=TIMEOUT_SECONDS) as response:
            if cookie := response.headers["Set-Cookie"]:
                headers["Cookie"] = cookie.partition(";")[0]
            return json.load(response)

    def check_response(method: str, path: str, response: Any) -> None:
        assert_mutations_are_invalid(build_validator(document, path, method), response, f"{method} {path}")
        unchecked_operations.remove((method, path))

    login_response = send_request("post", "/api/v1/session", {"name": "ada", "password": password})
    document = send_request("get", "/api/v1/openapi.json")
    for path, operations in document["paths"].items():
        unchecked_operations |= {(method, path) for method in operations if method != "get"}
    check_response("post", "/api/v1/session", login_response)

    pipeline.import_csv("time,t\n2026-03-01T12:00Z,1\n", "h", "1")
    deletion = send_request("delete", "/api/v1/readings?series=h/1/t&from=2026-03-01&to=2026-03-02&tz=UTC")
    check_response("delete", "/api/v1/readings", deletion)
    check_response("delete", "/api/v1/session", send_request("delete", "/api/v1/session"))
    assert not unchecked_operations
