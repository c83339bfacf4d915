//! A blocking HTTP client for the API, readiness and metrics routes of a service.

use std::time::Duration;

use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;
use tidemill_core::Timestamp;
use ureq::Agent;

use crate::wait_until_ok;

/// The response of `/api/v1/samples`.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
pub struct Samples {
    pub time: Vec<Timestamp>,
    pub value: Vec<f64>,
    pub gaps: Vec<Value>,
}

/// The response of `/api/v1/events`.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
pub struct Events {
    pub start: Vec<Timestamp>,
    pub end: Vec<Timestamp>,
    pub state: Vec<String>,
}

#[derive(Clone)]
pub struct ApiClient {
    pub port: u16,
    agent: Agent,
    header: Option<(String, String)>,
}

impl ApiClient {
    pub fn new(port: u16) -> ApiClient {
        ApiClient::with_timeout(port, Duration::from_mins(1))
    }

    pub fn with_timeout(port: u16, timeout: Duration) -> ApiClient {
        let config =
            Agent::config_builder().proxy(None).http_status_as_error(false).timeout_global(Some(timeout));
        ApiClient { port, agent: config.build().into(), header: None }
    }

    pub fn with_header(&self, name: &str, value: &str) -> ApiClient {
        ApiClient { header: Some((name.to_owned(), value.to_owned())), ..self.clone() }
    }

    pub fn with_login(&self, name: &str, password: &str) -> ApiClient {
        self.with_header(
            "Authorization",
            &format!("Basic {}", BASE64_STANDARD.encode(format!("{name}:{password}"))),
        )
    }

    /// Sends a GET request and returns the status code and the body. Only a transport failure is an `Err`.
    pub fn request(&self, path: &str, query: &[(&str, &str)]) -> Result<(u16, String), String> {
        let request = self
            .agent
            .get(format!("http://127.0.0.1:{}{path}", self.port))
            .query_pairs(query.iter().copied());
        let request = self.header.iter().fold(request, |request, (name, value)| request.header(name, value));
        let mut response = request.call().map_err(|error| error.to_string())?;
        let body = response.body_mut().with_config().limit(u64::MAX).read_to_string();
        Ok((response.status().as_u16(), body.map_err(|error| error.to_string())?))
    }

    /// Requests `/api/v1/<route>` and decodes the JSON. A status other than 200 is `Err("<status> <body>")`.
    pub fn get<T: DeserializeOwned>(&self, route: &str, query: &[(&str, &str)]) -> Result<T, String> {
        match self.request(&format!("/api/v1/{route}"), query)? {
            (200, body) => Ok(serde_json::from_str(&body)
                .unwrap_or_else(|error| panic!("invalid response from {route}: {error}"))),
            (status, body) => Err(format!("{status} {body}")),
        }
    }

    /// Requests `/api/v1/<route_with_query>`, and panics unless the status is 200.
    #[track_caller]
    pub fn query_json(&self, route_with_query: &str) -> Value {
        self.get(route_with_query, &[])
            .unwrap_or_else(|error| panic!("GET {route_with_query} failed: {error}"))
    }

    pub fn get_samples(&self, series: &str) -> Result<Samples, String> {
        self.get("samples", &[("series", series)])
    }

    pub fn get_events(&self, series: &str) -> Result<Events, String> {
        self.get("events", &[("series", series)])
    }

    /// Waits until `series` has at least `min_count` samples, and returns all of them.
    #[track_caller]
    pub fn wait_for_samples(&self, series: &str, min_count: usize) -> Samples {
        wait_until_ok(|| {
            let samples = self.get_samples(series)?;
            let sample_count = samples.time.len();
            (sample_count >= min_count)
                .then_some(samples)
                .ok_or_else(|| format!("{series} has {sample_count} samples, expected at least {min_count}"))
        })
    }

    #[track_caller]
    pub fn wait_until_ready(&self) {
        wait_until_ok(|| self.request("/readyz", &[]).and_then(|(status, body)| (status == 200).ok_or(body)));
    }

    #[track_caller]
    pub fn get_metric(&self, name: &str) -> f64 {
        let (_, metrics) = self.request("/metrics", &[]).unwrap();
        let value = metrics.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok());
        value.unwrap_or_else(|| panic!("metric {name} is missing from:\n{metrics}"))
    }
}
