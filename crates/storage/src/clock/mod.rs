//! The store's own measure of time, against which the clocks of its processes and its sources are checked.

mod evidence;
mod handle;
mod skew;
mod timeline;

pub(crate) use evidence::ignore_undecodable;
pub use handle::StoreClock;
pub use skew::SourceSkew;
pub use timeline::ClockReading;
