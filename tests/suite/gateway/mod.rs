//! Tests of the gateway with real MQTT clients, both embedded in the broker and standalone with Mosquitto.

mod corrections;
mod delivery;
mod dry_run;
mod fixture;
mod presets;
mod retain_flag;
mod timing;
