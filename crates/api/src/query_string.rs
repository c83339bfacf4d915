//! Deserializes a query string into a route's parameter set.
//!
//! A parameter set is a struct of parameter groups. Each group is deserialized from the whole query
//! string, because `#[serde(flatten)]` supports neither repeated keys nor typed values.

use std::{collections::HashSet, error::Error};

use axum::{
    extract::FromRequestParts,
    http::{Request, request::Parts},
};
use axum_extra::extract::Query;
use serde::de::DeserializeOwned;
use utoipa::openapi::{RefOr, Required, Schema, path::Parameter};

use crate::{
    error::ApiError,
    parameters::{FormatParameter, TimeZoneParameter},
};

/// Clients send these to every route, so they are validated and ignored where they are not declared.
const UNIVERSAL_PARAMETERS: [&str; 2] = ["format", "tz"];

/// The query parameters of a route. Implemented by [`parameter_set`].
pub(crate) trait ParameterSet: Sized + Send + 'static {
    fn describe_parameters() -> Vec<Parameter>;

    fn deserialize_groups(query: &mut QueryString) -> impl Future<Output = Result<Self, ApiError>> + Send;
}

/// Defines a struct whose fields are parameter groups, and implements [`ParameterSet`] for it.
macro_rules! parameter_set {
    (struct $name:ident { $($field:ident: $group:ty),+ $(,)? }) => {
        pub(crate) struct $name {
            $($field: $group),+
        }

        impl $crate::query_string::ParameterSet for $name {
            fn describe_parameters() -> Vec<utoipa::openapi::path::Parameter> {
                [$(<$group as utoipa::IntoParams>::into_params(|| None)),+].concat()
            }

            async fn deserialize_groups(
                query: &mut $crate::query_string::QueryString,
            ) -> Result<Self, $crate::error::ApiError> {
                Ok($name { $($field: query.deserialize().await?),+ })
            }
        }
    };
}
pub(crate) use parameter_set;

/// Parses `raw_query`. `declared` must be the result of `Parameters::describe_parameters`.
pub(crate) async fn parse_parameters<Parameters: ParameterSet>(
    raw_query: &str,
    declared: &[Parameter],
) -> Result<Parameters, ApiError> {
    let mut query = QueryString::new(raw_query)?;
    let pairs: Vec<(String, String)> = query.deserialize().await?;
    validate_names(&pairs, declared)?;
    query.deserialize::<TimeZoneParameter>().await?;
    if !declared.iter().any(|parameter| parameter.name == "format") {
        query.deserialize::<FormatParameter>().await?;
    }
    Parameters::deserialize_groups(&mut query).await
}

/// A query string without its empty parameters, which count as absent.
pub(crate) struct QueryString(Parts);

impl QueryString {
    fn new(raw_query: &str) -> Result<QueryString, ApiError> {
        let has_value = |pair: &&str| pair.split_once('=').is_some_and(|(_, value)| !value.is_empty());
        let pairs: Vec<_> = raw_query.split('&').filter(has_value).collect();
        let request =
            Request::get(format!("/?{}", pairs.join("&"))).body(()).map_err(ApiError::bad_request)?;
        Ok(QueryString(request.into_parts().0))
    }

    pub async fn deserialize<Group: DeserializeOwned>(&mut self) -> Result<Group, ApiError> {
        match Query::from_request_parts(&mut self.0, &()).await {
            Ok(Query(group)) => Ok(group),
            // The source has the form "<parameter>: <reason>".
            Err(rejection) => Err(ApiError::bad_request(rejection.source().unwrap_or(&rejection))),
        }
    }
}

/// Rejects unknown, repeated and missing parameters. Ignoring a misspelled parameter would return a
/// plausible result of a different query.
fn validate_names(pairs: &[(String, String)], declared: &[Parameter]) -> Result<(), ApiError> {
    let mut given_names = HashSet::new();
    for (name, _) in pairs {
        let parameter = declared.iter().find(|parameter| parameter.name == *name);
        if parameter.is_none() && !UNIVERSAL_PARAMETERS.contains(&name.as_str()) {
            let declared_names: Vec<_> = declared.iter().map(|parameter| parameter.name.as_str()).collect();
            let message =
                format!("unknown parameter {name:?}; this route accepts {}", declared_names.join(", "));
            return Err(ApiError::bad_request(message));
        }
        let is_repeatable =
            parameter.is_some_and(|parameter| matches!(parameter.schema, Some(RefOr::T(Schema::Array(_)))));
        if !given_names.insert(name) && !is_repeatable {
            return Err(ApiError::bad_request(format!("parameter {name:?} must not be repeated")));
        }
    }
    let is_missing = |parameter: &&Parameter| {
        matches!(parameter.required, Required::True) && !given_names.contains(&parameter.name)
    };
    match declared.iter().find(is_missing) {
        Some(parameter) => Err(ApiError::bad_request(format!("parameter {:?} is required", parameter.name))),
        None => Ok(()),
    }
}
