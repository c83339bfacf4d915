//! Authenticates passwords and session tokens against `users.toml`, which is reloaded while a service runs.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::Duration,
};

use argon2::{Argon2, PasswordVerifier};
use tidemill_core::{DAY, DurationMs, Timestamp};
use tidemill_runtime::{lock_mutex, run_blocking};
use tokio::sync::{Semaphore, watch};

use super::{
    file::{UserTable, read_users},
    login::Login,
};
use crate::readiness::ReadinessCheck;

pub(crate) const SESSION_LIFETIME: DurationMs = 30 * DAY;
/// A token that expires later than this from now was issued by a clock that was far ahead.
const MAX_REMAINING_LIFETIME: DurationMs = SESSION_LIFETIME + DAY;

const RELOAD_INTERVAL: Duration = Duration::from_millis(500);

/// Each Argon2 hash takes 19 MB and tens of milliseconds. The limit also slows password guessing.
const MAX_CONCURRENT_HASHES: usize = 2;

#[derive(Clone)]
pub struct UserRegistry {
    table: watch::Receiver<UserTable>,
    /// A MAC of each user's last verified password, so that Argon2 runs only once per password.
    verified_passwords: Arc<Mutex<HashMap<String, blake3::Hash>>>,
    hash_permits: Arc<Semaphore>,
}

/// Publishes each change of `users.toml` until all receivers are dropped.
async fn reload_users(directory: PathBuf, sender: watch::Sender<UserTable>) {
    let file_check = ReadinessCheck::new("users", "users file");
    while !sender.is_closed() {
        tokio::time::sleep(RELOAD_INTERVAL).await;
        let directory = directory.clone();
        let result = run_blocking(move || read_users(&directory).map_err(|error| format!("{error:#}"))).await;
        if let Some(table) = file_check.record_result(result).filter(|table| *table != *sender.borrow()) {
            sender.send_replace(table);
        }
    }
}

impl UserRegistry {
    /// Reads `users.toml` in `directory` and spawns a task that reloads it. While the file is unreadable, the last
    /// valid table stays in effect.
    pub fn watch_directory(directory: &Path) -> anyhow::Result<UserRegistry> {
        let (sender, table) = watch::channel(read_users(directory)?);
        tokio::spawn(reload_users(directory.to_owned(), sender));
        let hash_permits = Arc::new(Semaphore::new(MAX_CONCURRENT_HASHES));
        Ok(UserRegistry { table, verified_passwords: Arc::default(), hash_permits })
    }

    pub fn is_empty(&self) -> bool {
        self.table.borrow().is_empty()
    }

    pub(crate) fn has_http_users(&self) -> bool {
        self.table.borrow().values().any(|user| user.role.has_http_access())
    }

    /// Returns the account `name`, without authenticating anyone.
    pub fn find_user(&self, name: &str) -> Option<Login> {
        self.table.borrow().get(name).map(|user| Login { name: name.to_owned(), user: user.clone() })
    }

    /// Returns `None` if `name` is unknown or `password` is wrong.
    pub async fn authenticate(&self, name: &str, password: &str) -> Option<Login> {
        let login = self.find_user(name);
        let password_mac = login.as_ref().map(|login| login.sign_message(&format!("password {password}")));
        let is_cached = || {
            password_mac.is_some() && lock_mutex(&self.verified_passwords).get(name) == password_mac.as_ref()
        };
        if is_cached() {
            return login;
        }
        let permit = self.hash_permits.clone().acquire_owned().await.ok()?;
        // A concurrent request may have verified the same password while this one waited for the permit.
        if is_cached() {
            return login;
        }
        // For an unknown name, verify another user's hash, so that the response time does not reveal valid names.
        let password_hash = match &login {
            Some(login) => login.user.password_hash.clone(),
            None => self.table.borrow().values().next()?.password_hash.clone(),
        };
        let password = password.to_owned();
        let is_match = run_blocking(move || {
            // The closure owns the permit because hashing continues if the request is cancelled.
            let _permit = permit;
            Argon2::default().verify_password(password.as_bytes(), password_hash.as_str()).is_ok()
        })
        .await;
        let password_mac = password_mac.filter(|_| is_match)?;
        lock_mutex(&self.verified_passwords).insert(name.to_owned(), password_mac);
        login
    }

    /// Returns `None` if `token` is malformed, has expired at `now`, or was issued before its account changed.
    pub(crate) fn authenticate_session_token(&self, token: &str, now: Timestamp) -> Option<Login> {
        let mut parts = token.splitn(3, '.');
        let expires_at = Timestamp::from_millis(parts.next()?.parse().ok()?);
        let signature: blake3::Hash = parts.next()?.parse().ok()?;
        let is_current = (1..=MAX_REMAINING_LIFETIME).contains(&expires_at.saturating_duration_since(now));
        self.find_user(parts.next()?)
            .filter(|login| is_current && login.sign_session(expires_at) == signature)
    }

    /// Returns when the account of `login` has been removed or changed.
    pub async fn wait_for_revocation(&self, login: &Login) {
        let _ = self.table.clone().wait_for(|table| table.get(&login.name) != Some(&login.user)).await;
    }
}
