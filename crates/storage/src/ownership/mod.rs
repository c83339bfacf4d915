//! Which edge and device logins may write to each device.
//!
//! A device belongs to the first login that writes to it. Another login, or one from another site, needs a grant
//! from an admin. A column without a login is never checked.

mod grants;
mod guard;

pub use grants::{DeviceGrants, Ownership};
pub(crate) use guard::OwnershipGuard;
