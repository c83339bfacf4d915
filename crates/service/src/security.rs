//! Binds listeners, and refuses an address other than loopback unless users exist.

use std::{net::SocketAddr, path::PathBuf};

use anyhow::ensure;

use crate::{
    listener::{Listener, TlsHandshaker, bind_tcp_listener},
    telemetry::Telemetry,
    tls,
    users::UserRegistry,
};

/// The users and the TLS certificate in a security directory.
#[derive(Clone)]
pub struct SecurityContext {
    pub users: UserRegistry,
    directory: PathBuf,
    /// True in a container whose plaintext ports are published only on the host's loopback interface.
    is_published_on_loopback: bool,
}

impl SecurityContext {
    pub fn load(directory: PathBuf, is_published_on_loopback: bool) -> anyhow::Result<SecurityContext> {
        let users = UserRegistry::watch_directory(&directory)?;
        Ok(SecurityContext { users, directory, is_published_on_loopback })
    }

    /// Binds `address` without TLS. Errors name `flag`, the command-line flag that sets the address.
    pub fn bind_plaintext(&self, address: SocketAddr, flag: &str) -> anyhow::Result<Listener> {
        self.bind_listener(address, flag, None)
    }

    /// Binds `address` with TLS. Errors name `flag`, the command-line flag that sets the address.
    pub fn bind_tls(
        &self,
        address: SocketAddr,
        flag: &str,
        telemetry: &Telemetry,
    ) -> anyhow::Result<Listener> {
        let handshaker = TlsHandshaker {
            failed_handshakes: telemetry
                .register_counter("failed_handshakes", "TLS handshakes that failed or timed out"),
            acceptor: tls::load_server_config(&self.directory)?.into(),
        };
        self.bind_listener(address, flag, Some(handshaker))
    }

    fn bind_listener(
        &self,
        address: SocketAddr,
        flag: &str,
        tls: Option<TlsHandshaker>,
    ) -> anyhow::Result<Listener> {
        let is_loopback_only =
            address.ip().to_canonical().is_loopback() || (self.is_published_on_loopback && tls.is_none());
        ensure!(
            is_loopback_only || !self.users.is_empty(),
            "{flag} {address} can be reached from other machines, and there are no users in {}; \
             make one with `tidemill user add NAME --role admin`",
            self.directory.display()
        );
        Ok(Listener::new(bind_tcp_listener(address, flag)?, tls, is_loopback_only)?)
    }
}
