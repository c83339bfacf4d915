//! The formats of tabular responses.

use axum::{
    body::Body,
    http::header::CONTENT_TYPE,
    response::{IntoResponse, Response},
};
use serde::Deserialize;
use utoipa::ToSchema;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Format {
    #[default]
    Json,
    /// JSON with one object per row, as Grafana's Infinity data source requires.
    Rows,
    Csv,
}

impl Format {
    pub fn build_response(self, body: impl Into<Body>) -> Response {
        let media_type = if self == Format::Csv { "text/csv; charset=utf-8" } else { "application/json" };
        ([(CONTENT_TYPE, media_type)], body.into()).into_response()
    }
}
