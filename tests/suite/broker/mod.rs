//! Tests of the broker process with conforming and non-conforming MQTT clients.

mod fixture;
mod limits;
mod protocol;
mod restarts;
mod shared_subscriptions;
