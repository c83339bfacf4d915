//! Tests of the path from messages to committed readings, with a simulated clock.

mod device_clocks;
mod fixture;
mod logins;
mod ordering;
mod quota;
mod server_clock;
mod values;
