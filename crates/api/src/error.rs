//! Maps errors to an HTTP status and a JSON body.

use std::{fmt::Display, io};

use axum::{
    Json,
    http::{StatusCode, header::RETRY_AFTER},
    response::{IntoResponse, Response},
};
use tidemill_admin::AdminError;
use tidemill_query::{QueryError, RetryableError};
use tidemill_storage::StorageError;
use tidemill_views::ViewError;

use crate::responses::ErrorResponse;

const RETRY_AFTER_SECONDS: &str = "5";

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub(crate) struct ApiError {
    status: StatusCode,
    message: String,
    /// A concurrent mutation invalidated the read, so an immediate retry is likely to succeed.
    is_conflict: bool,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Display) -> ApiError {
        ApiError { status, message: message.to_string(), is_conflict: false }
    }

    pub fn bad_request(message: impl Display) -> ApiError {
        ApiError::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn invalid_parameter(name: &str, reason: impl Display) -> ApiError {
        ApiError::bad_request(format!("{name}: {reason}"))
    }

    pub fn unavailable(message: impl Display) -> ApiError {
        ApiError::new(StatusCode::SERVICE_UNAVAILABLE, message)
    }

    pub fn internal(message: impl Display) -> ApiError {
        ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let retry_after =
            (self.status == StatusCode::SERVICE_UNAVAILABLE).then_some([(RETRY_AFTER, RETRY_AFTER_SECONDS)]);
        (self.status, retry_after, Json(ErrorResponse { error: self.message })).into_response()
    }
}

impl RetryableError for ApiError {
    fn is_retryable(&self) -> bool {
        self.is_conflict
    }
}

impl From<StorageError> for ApiError {
    fn from(error: StorageError) -> ApiError {
        let status = if error.is_retryable() {
            StatusCode::SERVICE_UNAVAILABLE
        } else {
            StatusCode::INTERNAL_SERVER_ERROR
        };
        ApiError { status, message: error.to_string(), is_conflict: error.is_conflict() }
    }
}

impl From<QueryError> for ApiError {
    fn from(error: QueryError) -> ApiError {
        match error {
            QueryError::Storage(error) => error.into(),
            QueryError::Overloaded => ApiError::unavailable(error),
            QueryError::SeriesNotFound(_) => ApiError::new(StatusCode::NOT_FOUND, error),
            _ => ApiError::bad_request(error),
        }
    }
}

impl From<ViewError> for ApiError {
    fn from(error: ViewError) -> ApiError {
        match error {
            ViewError::Query(error) => error.into(),
            ViewError::GroupNotFound(_) | ViewError::DocumentNotFound(_) => {
                ApiError::new(StatusCode::NOT_FOUND, error)
            }
            _ => ApiError::bad_request(error),
        }
    }
}

impl From<AdminError> for ApiError {
    fn from(error: AdminError) -> ApiError {
        match error {
            AdminError::Storage(error) => error.into(),
            AdminError::Query(error) => error.into(),
            AdminError::SeriesNotFound(_) => ApiError::new(StatusCode::NOT_FOUND, error),
            _ => ApiError::bad_request(error),
        }
    }
}

/// Handlers perform file I/O only to spool a large response.
impl From<io::Error> for ApiError {
    fn from(error: io::Error) -> ApiError {
        ApiError::internal(format!("cannot spool the response to a temporary file: {error}"))
    }
}
