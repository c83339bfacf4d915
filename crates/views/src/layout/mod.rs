//! The BSON layout of each view's documents. No I/O and no clock.

pub(crate) mod bins;
pub(crate) mod changes;
pub(crate) mod document;
pub(crate) mod fleet;
pub(crate) mod hours;
