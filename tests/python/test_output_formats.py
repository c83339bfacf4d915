"""Responses that other programs parse: HTML, CSV, Prometheus text, and the example Grafana dashboard."""

import csv
import json
from string import Template

import pytest
from html_text import ParsedHtml
from pipeline import Pipeline
from prometheus_client.parser import text_string_to_metric_families
from support import HOUR_MS, REPOSITORY_ROOT, get_now_ms, wait_until

MAPPING = """
[[mapping]]
topic = "special"
site = "{site}"
device = "{device}"
labels = { "2nd floor" = "{floor}" }
fields = [{ path = "t", unit = "{unit}" }]
"""
# Names with characters that are special in spreadsheets, HTML or Prometheus text.
SPECIAL_NAMES = {"site": "=SUM(1,2)", "device": '<img src=x> "ü" \\n', "unit": "@<b>", "floor": 'a"\\'}
SPECIAL_SERIES = "{site}/{device}/t".format(**SPECIAL_NAMES)


@pytest.fixture
def populated_pipeline(pipeline: Pipeline) -> Pipeline:
    """A running pipeline with SPECIAL_SERIES, a stale series and an open event."""
    pipeline.start_services(MAPPING)
    client = pipeline.connect_mqtt_client()
    client.publish("special", SPECIAL_NAMES | {"t": -1e-7})
    client.publish("tidemill/in/lab/dead", {"time": "2020-01-01T00:00:00Z", "t": 1})
    client.publish("tidemill/in/lab/hall/door", "open")
    wait_until(
        "readings of 4 series",
        lambda: sum(row["time"] is not None for row in pipeline.get_json("latest")) == 4,
    )
    return pipeline


def test_report_escapes_names_in_html_and_csv(populated_pipeline: Pipeline) -> None:
    title = "</title><script>x</script>"
    query = {"match": SPECIAL_NAMES["site"], "from": "-1h", "below": 0, "title": title}
    html = ParsedHtml(populated_pipeline.get_text("/api/v1/report", query | {"format": "html"}))
    assert not html.tags & {"script", "img", "b"}
    assert {SPECIAL_SERIES, title} <= set(html.text_nodes)
    csv_text = populated_pipeline.get_text("/api/v1/report", query | {"format": "csv"})
    rows = csv.DictReader(csv_text.splitlines())
    assert {(row["series"], row["unit"]) for row in rows} == {(f"'{SPECIAL_SERIES}", "'@<b>")}


def test_prometheus_client_parses_latest_values_with_special_names(populated_pipeline: Pipeline) -> None:
    text = populated_pipeline.get_text("/api/v1/latest", {"format": "prometheus"})
    families = list(text_string_to_metric_families(text))
    assert [(family.name, family.type) for family in families] == [
        ("tidemill_value", "gauge"),
        ("tidemill_live", "gauge"),
    ]
    values, liveness = (
        {"{site}/{device}/{metric}".format(**sample.labels): sample.value for sample in family.samples}
        for family in families
    )
    assert values == {SPECIAL_SERIES: -1e-7, "lab/hall/door": 1, "lab/hall/online": 1}
    assert liveness == dict.fromkeys(values, 1) | {"lab/dead/t": 0}
    labels = families[0].samples[0].labels
    assert labels["unit"] == SPECIAL_NAMES["unit"]
    assert labels["label_2nd_floor"] == SPECIAL_NAMES["floor"]


def test_repeated_selectors_select_their_union(populated_pipeline: Pipeline) -> None:
    def list_series(query: object) -> list[str]:
        return [row["series"] for row in populated_pipeline.get_json("latest", query)]

    name_query = {"series": "lab/dead/t", "match": ["lab/*/door", "lab/dead"]}
    assert list_series(name_query) == ["lab/dead/t", "lab/hall/door"]
    assert list_series({"label": ["2nd floor=1", f"2nd floor={SPECIAL_NAMES['floor']}"]}) == [SPECIAL_SERIES]


def test_grafana_dashboard_queries_return_the_declared_column_types(pipeline: Pipeline) -> None:
    pipeline.start_services('[[alert]]\nname = "motion"\nmatch = "lab"\nopen = "0s"')
    client = pipeline.connect_mqtt_client()
    for motion, field in [("on", "fired"), ("off", "end")]:
        client.publish("tidemill/in/lab/desk", {"temperature": 21.5, "motion": motion})
        wait_until(
            f"an alert with the field {field!r} set",
            lambda field=field: any(alert[field] for alert in pipeline.get_json("alerts")),
        )

    dashboard = json.loads((REPOSITORY_ROOT / "deploy/grafana/dashboard.json").read_text())
    datasource_yaml = (REPOSITORY_ROOT / "deploy/grafana/datasource.yaml").read_text()
    now = get_now_ms()
    variables = {variable["name"]: variable["query"] for variable in dashboard["templating"]["list"]}
    variables |= {"__from": now - 24 * HOUR_MS, "__to": now}
    python_types = {"timestamp_epoch": int, "number": float, "string": str, "boolean": bool}
    for panel in dashboard["panels"]:
        assert all(f"{key}: {value}\n" in datasource_yaml for key, value in panel["datasource"].items())
        for target in panel["targets"]:
            query = [
                (parameter["key"], Template(parameter["value"]).substitute(variables))
                for parameter in target["url_options"]["params"]
            ]
            rows = json.loads(pipeline.get_text(target["url"], query))
            for column in target["columns"]:
                actual_types = {type(row[column["selector"]]) for row in rows} - {type(None)}
                assert actual_types == {python_types[column["type"]]}, (panel["title"], column)
