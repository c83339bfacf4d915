//! User accounts: the file `users.toml`, password verification and session tokens.

mod file;
mod login;
mod registry;

pub use file::{Role, USERS_FILE, User, UserTable, generate_password, read_users, update_users};
pub use login::Login;
pub(crate) use registry::SESSION_LIFETIME;
pub use registry::UserRegistry;
