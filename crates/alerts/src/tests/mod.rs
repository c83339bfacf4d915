//! In-process tests with SQLite, a simulated clock and a sender that records notifications.

mod clocks;
mod damage;
mod delivery;
mod fixture;
mod leases;
mod rules;
mod stored_format;
