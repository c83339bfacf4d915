//! The request handlers. Each parses its parameters, calls one layer below, and encodes the result.

pub(crate) mod alerts;
pub(crate) mod analytics;
pub(crate) mod catalog;
pub(crate) mod deletion;
pub(crate) mod diagnostics;
pub(crate) mod reports;
pub(crate) mod samples;
pub(crate) mod time_series;
pub(crate) mod views;
