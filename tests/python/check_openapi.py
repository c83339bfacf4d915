"""Validates the OpenAPI document, and strictly validates the response of each GET route against it.

Usage: check_openapi.py PORT START_MS

The server must have readings of h/1/t and h/1/motion in the minute from START_MS, with the label `floor`.
The temperature must exceed 9 in that minute.
"""

import json
import sys
from collections.abc import Collection, Iterator
from typing import Any
from urllib.parse import urlencode

import openapi_spec_validator
from jsonschema import Draft202012Validator
from support import MINUTE_MS, TIMEOUT_SECONDS, URL_OPENER

# The readings above give these routes no data. test_openapi.py provides data for them too.
PATHS_WITHOUT_DATA = {"/api/v1/advice", "/api/v1/alerts", "/api/v1/rejects", "/api/v1/fleet"}
# An intact store has no losses.
LOSSES_PATH = "/api/v1/losses"
OPENAPI_PATH = "/api/v1/openapi.json"


def close_schema(schema: Any, is_fragment: bool = False) -> Any:
    """Returns a copy of `schema` that rejects undeclared properties at every depth.

    A fragment is a component or a member of `allOf`. It declares only some of an object's properties, so
    the schema that refers to it is closed instead.
    """
    if not isinstance(schema, dict):
        return schema
    closed = dict(schema)
    if "properties" in schema:
        closed["properties"] = {name: close_schema(child) for name, child in schema["properties"].items()}
    for keyword in schema.keys() & {"items", "additionalProperties"}:
        closed[keyword] = close_schema(schema[keyword])
    for keyword in schema.keys() & {"allOf", "anyOf", "oneOf", "prefixItems"}:
        closed[keyword] = [close_schema(child, keyword == "allOf") for child in schema[keyword]]
    if not is_fragment:
        closed["unevaluatedProperties"] = False
    return closed


def build_validator(document: Any, path: str, method: str = "get", status: str = "200") -> Any:
    """Returns the strict validator of a JSON response, or None if the response is not JSON."""
    content = document["paths"][path][method]["responses"][status]["content"]
    if "application/json" not in content:
        return None
    schemas = document["components"]["schemas"]
    components = {name: close_schema(schema, is_fragment=True) for name, schema in schemas.items()}
    root_schema = close_schema(content["application/json"]["schema"])
    return Draft202012Validator(root_schema | {"components": {"schemas": components}})


def assert_mutations_are_invalid(validator: Any, response: Any, description: str) -> None:
    """Asserts that an undeclared property, a missing property and a wrong type each fail validation."""
    is_list = isinstance(response, list)
    original = response[0] if is_list else response

    def is_valid(mutated: Any) -> bool:
        return validator.is_valid([mutated] if is_list else mutated)

    assert is_valid(original), description
    assert not is_valid({}), f"{description}: the schema accepts an empty object"
    if not isinstance(original, dict):
        return
    assert not is_valid(original | {"undeclared": 1}), f"{description}: the schema accepts an extra property"
    assert any(
        not is_valid({name: value for name, value in original.items() if name != removed_name})
        for removed_name in original
    ), f"{description}: the schema requires no property"
    for name in original:
        assert not is_valid(original | {name: [[[None]]]}), f"{description}: {name} accepts a wrong type"


def has_data(response: Any) -> bool:
    """False for an empty list, and for a columnar response whose columns are all empty."""
    if isinstance(response, list):
        return any(has_data(item) for item in response)
    if isinstance(response, dict):
        columns = [value for value in response.values() if isinstance(value, list)]
        return any(columns) if columns else bool(response)
    return True


def generate_queries(path: str, operation: Any, start_ms: int) -> Iterator[dict[str, object]]:
    """Yields a query for each response shape that the parameters of `operation` can select."""
    declared_names = {parameter["name"] for parameter in operation.get("parameters", [])}
    series = "h/1/motion" if "event" in path else "h/1/t"
    defaults = {"from": start_ms, "to": start_ms + MINUTE_MS, "above": 9, "model": "bins"}
    base_query = {name: value for name, value in defaults.items() if name in declared_names}
    selections = [{"series": series}, {"match": series}, {"match": series, "group": "floor"}]
    if path.endswith("/fleet"):
        # On this route, `group` is not a label but the name of a fleet group, which may not exist.
        selections = [{"series": series}, {"match": series}]
    elif "series" not in declared_names:
        # No time range is set, because an alert can be later than the readings.
        base_query = {}
        selections = [{}]
    for selection in selections:
        for query in [selection, selection | {"format": "rows"}]:
            if query.keys() <= declared_names:
                yield base_query | query


def check_get_routes(port: int, start_ms: int, paths_without_data: Collection[str] = ()) -> Any:
    """Returns the OpenAPI document. Only the responses of `paths_without_data` may be empty."""

    def get_body(url_path: str) -> bytes:
        with URL_OPENER.open(f"http://127.0.0.1:{port}{url_path}", timeout=TIMEOUT_SECONDS) as response:
            return response.read()

    document = json.loads(get_body(OPENAPI_PATH))
    openapi_spec_validator.validate(document)
    for path, operations in document["paths"].items():
        # The schema of the document itself is the OpenAPI specification.
        if "get" not in operations or path == OPENAPI_PATH:
            continue
        validator = build_validator(document, path)
        queries = list(generate_queries(path, operations["get"], start_ms))
        assert queries, f"no query was generated for {path}"
        if path.endswith("/fleet"):
            queries += [{"group": group, "at": start_ms} for group in json.loads(get_body(path))]
        for query in queries:
            url_path = f"{path}?{urlencode(query)}"
            body = get_body(url_path)
            if validator is None:
                assert body or path in paths_without_data, f"{url_path} returned an empty body"
                continue
            response = json.loads(body)
            errors = [error.message for error in validator.iter_errors(response)]
            assert not errors, f"the response of {url_path} violates its schema: {errors}"
            if has_data(response):
                assert_mutations_are_invalid(validator, response, url_path)
            else:
                assert path in {*paths_without_data, LOSSES_PATH}, f"{url_path} returned no data: {response}"
    return document


if __name__ == "__main__":
    check_get_routes(int(sys.argv[1]), int(sys.argv[2]), PATHS_WITHOUT_DATA)
    print("all checks passed")
