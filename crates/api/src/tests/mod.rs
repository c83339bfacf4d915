//! In-process tests that send requests to the router, over SQLite and a simulated clock.

mod assets;
mod damage;
mod errors;
mod fixture;
mod limits;
mod openapi;
mod responses;
mod status;
