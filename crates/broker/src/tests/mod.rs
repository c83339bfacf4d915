//! Tests of a whole broker across restarts, over in-memory streams.

mod damage;
mod fixture;
mod sessions;
