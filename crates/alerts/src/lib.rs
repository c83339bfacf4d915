//! Alerting rules, their notifications, and scheduled reports.
//!
//! Each evaluation cycle queries the current state of the series, so a replay of old data triggers no
//! notification. An alert is stored together with its pending notifications, so a restart neither repeats
//! nor loses one. A lease restricts evaluation to one process at a time.

mod alert;
mod channels;
mod conditions;
mod config;
mod email;
mod evaluator;
mod missing_rules;
mod mqtt;
mod notification;
mod notifier;
mod report_schedule;
mod series_clocks;
mod service;
mod settings;
mod silence_tracker;
mod store;
#[cfg(test)]
mod tests;
mod webhook;

pub use alert::AlertInstance;
pub use channels::send_test_notifications;
pub use conditions::SourceBacklog;
pub use missing_rules::start_missing_rules_check;
pub use service::start;
pub use settings::AlertSettings;
pub use store::AlertStore;
