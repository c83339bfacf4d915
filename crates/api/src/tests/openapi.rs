//! The public surface that the OpenAPI document declares, and its agreement with real responses.

use std::{collections::BTreeSet, fmt::Write};

use axum::http::header::CONTENT_TYPE;
use serde_json::{Map, Value};
use tidemill_core::{Point, SECOND};
use tidemill_storage::test_util::corrupt_documents;

use super::fixture::{Fixture, NOW, RANGE, START_TIME, list_example_queries};
use crate::encoding::damage::ERROR_FIELD;

fn as_array(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn get_reference_name(schema: &Value) -> Option<&str> {
    schema["$ref"].as_str()?.strip_prefix("#/components/schemas/")
}

/// Returns the names of the JSON types that `schema` allows.
fn list_types(schema: &Value) -> Vec<&str> {
    as_array(&schema["type"]).iter().chain([&schema["type"]]).filter_map(Value::as_str).collect()
}

/// Formats `schema` in a notation similar to TypeScript. Panics on an untyped schema or a bare object.
fn format_schema(schema: &Value) -> String {
    let join = |key: &str, separator: &str| {
        Vec::from_iter(as_array(&schema[key]).iter().map(format_schema)).join(separator)
    };
    if let Some(name) = get_reference_name(schema) {
        name.to_owned()
    } else if schema["anyOf"].is_array() {
        join("anyOf", " | ")
    } else if schema["allOf"].is_array() {
        join("allOf", " & ")
    } else if let Some(values) = schema["enum"].as_array() {
        Vec::from_iter(values.iter().map(Value::to_string)).join("|")
    } else if let Some(properties) = schema["properties"].as_object() {
        let fields = properties.iter().map(|(name, property)| {
            let is_required = as_array(&schema["required"]).contains(&name.as_str().into());
            assert!(is_required || name == ERROR_FIELD, "{name} is not required");
            format!("{name}{}: {}", if is_required { "" } else { "?" }, format_schema(property))
        });
        format!("{{ {} }}", Vec::from_iter(fields).join(", "))
    } else {
        match list_types(schema)[..] {
            [] => panic!("the schema has no type: {schema}"),
            ["array"] => format!("[{}]", format_schema(&schema["items"])),
            ["object"] => format!("Map<{}>", format_schema(&schema["additionalProperties"])),
            ref types => types.join("|"),
        }
    }
}

/// Validates `value` more strictly than JSON Schema does: an object must have exactly the declared
/// properties, in their order, except for the one that names damage.
fn matches_schema(value: &Value, schema: &Value, schemas: &Value) -> bool {
    let resolve = |schema: &Value| get_reference_name(schema).map_or(schema, |name| &schemas[name]).clone();
    let schema = resolve(schema);
    if let Some(variants) = schema["anyOf"].as_array() {
        return variants.iter().any(|variant| matches_schema(value, variant, schemas));
    }
    let parts = as_array(&schema["allOf"]).iter().chain([&schema]).map(resolve);
    let properties: Map<_, _> =
        parts.filter_map(|part| part["properties"].as_object().cloned()).flatten().collect();
    let allows = |type_name| list_types(&schema).contains(&type_name);
    match value {
        Value::Null => allows("null"),
        Value::Bool(_) => allows("boolean"),
        Value::Number(number) => allows("number") || (allows("integer") && !number.is_f64()),
        Value::String(_) => {
            allows("string") && schema["enum"].as_array().is_none_or(|values| values.contains(value))
        }
        Value::Array(items) => {
            allows("array") && items.iter().all(|item| matches_schema(item, &schema["items"], schemas))
        }
        Value::Object(fields) if properties.is_empty() => {
            allows("object")
                && fields
                    .values()
                    .all(|field| matches_schema(field, &schema["additionalProperties"], schemas))
        }
        Value::Object(fields) => {
            fields
                .keys()
                .eq(properties.keys().filter(|name| *name != ERROR_FIELD || fields.contains_key(*name)))
                && fields.iter().all(|(name, field)| matches_schema(field, &properties[name], schemas))
        }
    }
}

#[tokio::test(start_paused = true)]
async fn routes_parameters_and_schemas_match_the_snapshot() {
    let document = Fixture::new().await.get_ok("openapi.json").await.parse_json();
    let mut summary = String::new();
    for (path, operations) in document["paths"].as_object().unwrap() {
        for (method, operation) in operations.as_object().unwrap() {
            let parameters = as_array(&operation["parameters"]).iter().map(|parameter| {
                let name = parameter["name"].as_str().unwrap();
                let optional_marker = if parameter["required"] == true { "" } else { "?" };
                format!("{name}{optional_marker}: {}", format_schema(&parameter["schema"]))
            });
            writeln!(summary, "{} {path} ({})", method.to_uppercase(), Vec::from_iter(parameters).join(", "))
                .unwrap();
            for (media_type, content) in operation["responses"]["200"]["content"].as_object().unwrap() {
                writeln!(summary, "  {media_type}: {}", format_schema(&content["schema"])).unwrap();
            }
        }
    }
    for (name, schema) in document["components"]["schemas"].as_object().unwrap() {
        write!(summary, "\n{name} = {}", format_schema(schema)).unwrap();
    }
    insta::assert_snapshot!("public_surface", summary);
}

#[tokio::test(start_paused = true)]
async fn every_response_matches_its_declared_schema() {
    let fixture = Fixture::new().await;
    fixture.publish_status("api/host-1", &format!(r#"{{"time": {NOW}, "gauges": {{"alerts_firing": 1}}}}"#));
    // A recommendation requires more readings than the shared data set has.
    let sample =
        |index: i32| Point::sample(START_TIME + i64::from(index) * SECOND / 10, f64::from(index % 7), 0);
    fixture.append_records("plant/a/level", "m", &Vec::from_iter((0..1000).filter_map(sample))).await;
    // The list of losses requires a repair.
    fixture.append_records("shed/a/level", "m", &Vec::from_iter(sample(0))).await;
    let compactor = fixture.storage.block_compactor();
    for (partition, _) in compactor.list_partitions().await.unwrap() {
        compactor.compact_until_empty(&partition).await.unwrap();
    }
    corrupt_documents(&fixture.storage, "blocks", "shed/").await.unwrap();
    fixture.storage.checker().repair_store().await.unwrap();
    let document = fixture.get_ok("openapi.json").await.parse_json();

    let mut queries = list_example_queries();
    queries.extend([
        "status".to_owned(),
        "losses".to_owned(),
        "advice?match=plant".to_owned(),
        format!("activity?match=plant&{RANGE}"),
    ]);
    let mut untested_paths =
        BTreeSet::from_iter(document["paths"].as_object().unwrap().keys().map(String::as_str));
    for query in queries {
        let path = format!("/api/v1/{}", query.split('?').next().unwrap());
        untested_paths.remove(path.as_str());
        let response = fixture.get_ok(&query).await;
        let media_type = response.headers[CONTENT_TYPE].to_str().unwrap().split(';').next().unwrap();
        let schema = &document["paths"][&path]["get"]["responses"]["200"]["content"][media_type]["schema"];
        assert!(schema.is_object(), "{query}: {media_type} is not declared");
        if media_type == "application/json" {
            let body = response.parse_json();
            assert_ne!(body, Value::Array(Vec::new()), "{query}");
            assert!(matches_schema(&body, schema, &document["components"]["schemas"]), "{query}: {body}");
        }
    }
    let expected_untested =
        ["/api/v1/openapi.json", "/api/v1/readings", "/api/v1/session", "/healthz", "/metrics", "/readyz"];
    assert_eq!(untested_paths, expected_untested.into());
}
