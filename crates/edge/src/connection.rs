//! One TCP connection to a brickd.
//!
//! The `tinkerforge` crate's automatic reconnection is disabled: it busy-loops, loses the registered bricklets and
//! does not detect an unresponsive peer. Callers open a new connection instead.

use std::{fmt, io, ops::Deref, str::FromStr, thread::sleep, time::Duration};

use tidemill_service::address::{HostPort, split_credentials};
use tinkerforge::ip_connection::{ConnectError, IpConnection};

const DEFAULT_PORT: u16 = 4223;
const DISCONNECT_TIMEOUT: Duration = Duration::from_secs(1);
const READER_EXIT_DELAY: Duration = Duration::from_millis(20);

/// `[SECRET@]HOST[:PORT]`. `Display` omits the secret.
#[derive(Clone)]
pub struct BrickdAddress {
    host_port: HostPort,
    secret: Option<String>,
}

impl FromStr for BrickdAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<BrickdAddress, String> {
        // brickd has no user names, so a colon is part of the secret.
        let text = match text.trim().rsplit_once('@') {
            Some((secret, host_port)) => format!("{}@{host_port}", secret.replace(':', "%3A")),
            None => text.trim().to_owned(),
        };
        let (credentials, host_port) = split_credentials(&text);
        let secret = credentials.map(|(secret, _)| secret);
        if secret.as_ref().is_some_and(|secret| !secret.is_ascii()) {
            return Err("the brickd secret must be ASCII".to_owned());
        }
        // The inner error quotes the port, which is part of the secret if the text lacks `@HOST`.
        let host_port = HostPort::parse(host_port, DEFAULT_PORT)
            .map_err(|_| "invalid host or port: expected [SECRET@]HOST[:PORT], with a port up to 65535")?;
        Ok(BrickdAddress { host_port, secret })
    }
}

impl fmt::Display for BrickdAddress {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.host_port.fmt(formatter)
    }
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum ConnectionError {
    #[error(transparent)]
    Io(io::Error),
    #[error("the connection attempt failed")]
    ConnectFailed,
    #[error("a secret is configured, but brickd does not offer authentication")]
    AuthenticationUnavailable,
    #[error("brickd refused the secret")]
    AuthenticationFailed,
}

pub(crate) struct Connection(IpConnection);

impl Connection {
    /// Connects and, if `address` has a secret, authenticates. It blocks.
    pub fn open(address: &BrickdAddress) -> Result<Connection, ConnectionError> {
        let mut ip_connection = IpConnection::new();
        ip_connection.set_auto_reconnect(false);
        match ip_connection.connect(address.host_port.to_string()).recv() {
            Ok(Ok(())) => {}
            Ok(Err(ConnectError::IoError(error))) => return Err(ConnectionError::Io(error)),
            _ => return Err(ConnectionError::ConnectFailed),
        }
        let connection = Connection(ip_connection);
        if let Some(secret) = &address.secret {
            let response =
                connection.authenticate(secret).map_err(|_| ConnectionError::AuthenticationUnavailable)?;
            response.recv().map_err(|_| ConnectionError::AuthenticationFailed)?;
        }
        Ok(connection)
    }
}

impl Deref for Connection {
    type Target = IpConnection;

    fn deref(&self) -> &IpConnection {
        &self.0
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // Dropping a connected `IpConnection` would leak its reader thread.
        let _ = self.0.disconnect().recv_timeout(DISCONNECT_TIMEOUT);
        // The reader thread panics if the `IpConnection` is dropped before the thread has reported the closed socket.
        sleep(READER_EXIT_DELAY);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn address_decodes_the_secret_and_does_not_display_it() {
        let address: BrickdAddress = " the%20secret:2@shed ".parse().unwrap();
        assert_eq!(address.secret.as_deref(), Some("the secret:2"));
        assert_eq!(address.to_string(), "shed:4223");
    }

    #[test]
    fn secret_keeps_a_trailing_colon() {
        assert_eq!("key:@shed".parse::<BrickdAddress>().unwrap().secret.as_deref(), Some("key:"));
    }

    #[test]
    fn error_does_not_quote_an_invalid_port() {
        let error = "shed:hunter2".parse::<BrickdAddress>().err().unwrap();
        assert!(error.contains("port") && !error.contains("hunter2"), "{error}");
    }
}
