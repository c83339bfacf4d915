//! An authenticated user, and the signatures that are derived from the user's account.

use tidemill_core::Timestamp;

use super::file::{Role, User};

const KEY_DERIVATION_CONTEXT: &str = "tidemill login 1";

/// A snapshot of a user's account at the time of authentication.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Login {
    pub name: String,
    pub user: User,
}

impl Login {
    /// Returns the input of the key derivation. These bytes must never change: a change would end every dashboard
    /// session, make API processes of different versions reject each other's cookies, and change the owner ID of
    /// every MQTT session.
    fn encode_key_material(&self) -> String {
        let quote = |text: &String| format!("{text:?}");
        let User { role, site, topics, password_hash } = &self.user;
        let role = match role {
            Role::Edge => "Edge",
            Role::Device => "Device",
            Role::Writer => "Writer",
            Role::Api => "Api",
            Role::Viewer => "Viewer",
            Role::Admin => "Admin",
        };
        format!(
            "Login {{ name: {name}, user: User {{ role: {role}, site: {site}, topics: [{topics}], hash: {hash} }} }}",
            name = quote(&self.name),
            site = site.as_ref().map_or_else(|| "None".to_owned(), |site| format!("Some({})", quote(site))),
            topics = Vec::from_iter(topics.iter().map(quote)).join(", "),
            hash = quote(password_hash),
        )
    }

    /// Returns a MAC of `message`. The key is derived from the whole account, so computing it requires read
    /// access to `users.toml`, and any change of the account invalidates it.
    pub fn sign_message(&self, message: &str) -> blake3::Hash {
        let key = blake3::derive_key(KEY_DERIVATION_CONTEXT, self.encode_key_material().as_bytes());
        blake3::keyed_hash(&key, message.as_bytes())
    }

    pub(super) fn sign_session(&self, expires_at: Timestamp) -> blake3::Hash {
        self.sign_message(&format!("token {expires_at}"))
    }

    /// Returns `<expires_at>.<signature>.<user name>`, which any process with the same `users.toml` accepts in
    /// place of the password.
    pub(crate) fn create_session_token(&self, expires_at: Timestamp) -> String {
        format!("{expires_at}.{}.{}", self.sign_session(expires_at), self.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_login(name: &str, role: Role, site: Option<&str>, topics: &[&str]) -> Login {
        let user = User {
            role,
            site: site.map(str::to_owned),
            topics: topics.iter().map(|topic| (*topic).to_owned()).collect(),
            password_hash: "$argon2id$x".to_owned(),
        };
        Login { name: name.to_owned(), user }
    }

    #[test]
    fn key_material_is_stable_for_every_role() {
        for (role, role_name) in [
            (Role::Edge, "Edge"),
            (Role::Device, "Device"),
            (Role::Writer, "Writer"),
            (Role::Api, "Api"),
            (Role::Viewer, "Viewer"),
            (Role::Admin, "Admin"),
        ] {
            let expected = r#"Login { name: "ann", user: User { role: ROLE, site: None, topics: [], hash: "$argon2id$x" } }"#;
            assert_eq!(
                create_login("ann", role, None, &[]).encode_key_material(),
                expected.replace("ROLE", role_name)
            );
        }
    }

    #[test]
    fn key_material_is_stable_for_sites_topics_and_escapes() {
        let login = create_login("Zoë \"o'\\\t", Role::Device, Some("lab"), &["a/#", "b\u{301}"]);
        assert_eq!(
            login.encode_key_material(),
            concat!(
                r#"Login { name: "Zoë \"o'\\\t", user: User { role: Device, site: Some("lab"), "#,
                r#"topics: ["a/#", "b\u{301}"], hash: "$argon2id$x" } }"#
            )
        );
    }

    #[test]
    fn session_token_is_stable() {
        let key_material =
            br#"Login { name: "ann", user: User { role: Admin, site: None, topics: [], hash: "$argon2id$x" } }"#;
        let signature =
            blake3::keyed_hash(&blake3::derive_key("tidemill login 1", key_material), b"token 1000");
        let token =
            create_login("ann", Role::Admin, None, &[]).create_session_token(Timestamp::from_millis(1000));
        assert_eq!(token, format!("1000.{signature}.ann"));
    }
}
