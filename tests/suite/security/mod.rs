//! Authentication, authorization and TLS, over MQTT and HTTP.

mod fixture;
mod http;
mod mqtt;
mod tls;
