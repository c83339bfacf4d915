//! One module for each command, or group of related commands, with its arguments and its output.

pub mod advise;
pub mod alert;
pub mod api;
pub mod backup;
pub mod broker;
pub mod certs;
pub mod check;
pub mod clock;
pub mod config;
pub mod delete;
pub mod demo;
pub mod edge;
pub mod export;
pub mod gateway;
pub mod import;
pub mod mongodb_users;
pub mod query;
pub mod ready;
pub mod rename;
pub mod report;
pub mod sim;
pub mod status;
pub mod tap;
pub mod up;
pub mod user;
pub mod writers;
