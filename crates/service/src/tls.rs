//! The TLS configuration of listeners and clients.

use std::{fs, path::Path, sync::Arc};

use anyhow::{Context, ensure};
use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    client::verify_server_name,
    crypto::{CryptoProvider, aws_lc_rs},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
    server::ParsedCertificate,
};

pub const CERTIFICATE_FILE: &str = "cert.pem";
pub const KEY_FILE: &str = "key.pem";

fn create_crypto_provider() -> Arc<CryptoProvider> {
    Arc::new(aws_lc_rs::default_provider())
}

/// Loads the certificate chain and the private key from the security `directory`.
pub(crate) fn load_server_config(directory: &Path) -> anyhow::Result<Arc<ServerConfig>> {
    let read_file = |file_name| {
        let path = directory.join(file_name);
        fs::read(&path).with_context(|| {
            format!("TLS requires {}; create it with `tidemill certs --host NAME`", path.display())
        })
    };
    build_server_config(&read_file(CERTIFICATE_FILE)?, &read_file(KEY_FILE)?)
        .with_context(|| format!("cannot use {CERTIFICATE_FILE} and {KEY_FILE} in {}", directory.display()))
}

fn build_server_config(chain_pem: &[u8], key_pem: &[u8]) -> anyhow::Result<Arc<ServerConfig>> {
    let chain = CertificateDer::pem_slice_iter(chain_pem).collect::<Result<_, _>>()?;
    // The parser's error is discarded because it may quote a line of the key.
    let key = PrivateKeyDer::from_pem_slice(key_pem)
        .ok()
        .context("the key is not an unencrypted private key in PEM")?;
    let config = ServerConfig::builder_with_provider(create_crypto_provider())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, key)?;
    Ok(Arc::new(config))
}

pub fn load_system_roots() -> Vec<CertificateDer<'static>> {
    rustls_native_certs::load_native_certs().certs
}

/// Returns the certificates in `ca_pem`, or the system's if it is `None`. An empty set is an error.
pub fn load_root_certificates(ca_pem: Option<&str>) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let certificates = match ca_pem {
        Some(pem) => CertificateDer::pem_slice_iter(pem.as_bytes()).flatten().collect(),
        None => load_system_roots(),
    };
    ensure!(
        !certificates.is_empty(),
        "no trusted root certificate was found; specify a PEM file with --ca-file"
    );
    Ok(certificates)
}

pub(crate) fn build_client_config(ca_pem: Option<&str>) -> anyhow::Result<Arc<ClientConfig>> {
    let mut root_store = RootCertStore::empty();
    root_store.add_parsable_certificates(load_root_certificates(ca_pem)?);
    let config = ClientConfig::builder_with_provider(create_crypto_provider())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(root_store)
        .with_no_client_auth();
    Ok(Arc::new(config))
}

/// Returns true if `host` is a DNS name or an IP address.
pub fn is_valid_server_name(host: &str) -> bool {
    ServerName::try_from(host).is_ok()
}

/// Returns true if the certificate in the security `directory` is readable and was issued for `host`.
pub fn certificate_matches_host(directory: &Path, host: &str) -> bool {
    let Ok(der) = CertificateDer::from_pem_file(directory.join(CERTIFICATE_FILE)) else { return false };
    let Ok(certificate) = ParsedCertificate::try_from(&der) else { return false };
    ServerName::try_from(host).is_ok_and(|server_name| verify_server_name(&certificate, &server_name).is_ok())
}
