//! `tidemill certs`: creates a private certificate authority (CA), and issues this server's certificate.

use std::{
    collections::BTreeSet,
    fs,
    io::{self, Write},
    path::Path,
};

use anyhow::{Context, ensure};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, date_time_ymd,
};
use tidemill_runtime::files::{write_private_file, write_public_file};
use tidemill_service::{
    config::ConfigFile,
    flags::SecurityDirArgs,
    tls::{CERTIFICATE_FILE, KEY_FILE, is_valid_server_name},
};

pub const CA_CERTIFICATE_FILE: &str = "ca.pem";
const CA_KEY_FILE: &str = "ca-key.pem";
/// Lists the subject alternative names of the current server certificate.
const HOSTS_FILE: &str = "hosts.txt";
const LOOPBACK_HOSTS: [&str; 3] = ["localhost", "127.0.0.1", "::1"];

#[derive(clap::Args)]
pub struct CertsArgs {
    /// A host name or IP address that clients use for this server; repeatable. Loopback is always included
    #[arg(long = "host", value_name = "NAME")]
    hosts: Vec<String>,

    #[command(flatten)]
    security_directory: SecurityDirArgs,
}

impl CertsArgs {
    /// Keeps the CA and the host names of previous runs, so that enrolled edges can still connect.
    pub fn run(self, config: &ConfigFile) -> anyhow::Result<()> {
        for host in &self.hosts {
            ensure!(
                is_valid_server_name(host),
                "--host {host:?} must be a host name or an IP address, without a port"
            );
        }
        let directory = self.security_directory.resolve(config)?;
        let previous_hosts = fs::read_to_string(directory.join(HOSTS_FILE)).unwrap_or_default();
        let implicit_hosts = previous_hosts.split_whitespace().chain(LOOPBACK_HOSTS).map(str::to_owned);
        let hosts = Vec::from_iter(self.hosts.into_iter().chain(implicit_hosts).collect::<BTreeSet<_>>());

        let ca_path = directory.join(CA_CERTIFICATE_FILE);
        let certificate_path = directory.join(CERTIFICATE_FILE);
        ensure!(
            ca_path.exists() || !certificate_path.exists(),
            "{} was not created by this command; move it to another directory first",
            certificate_path.display()
        );
        let issuer = load_or_create_ca(&directory)?;

        let mut parameters = build_certificate_parameters("Tidemill", hosts.clone())?;
        parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        parameters.use_authority_key_identifier_extension = true;
        let server_key = KeyPair::generate()?;
        write_private_file(&directory.join(KEY_FILE), &server_key.serialize_pem())?;
        write_public_file(&certificate_path, &parameters.signed_by(&server_key, &issuer)?.pem())?;
        write_private_file(&directory.join(HOSTS_FILE), &hosts.join("\n"))?;
        Ok(writeln!(
            io::stdout(),
            "Made a certificate for {}. Services use it from their next start.\nClients trust {}",
            hosts.join(", "),
            ca_path.display()
        )?)
    }
}

fn load_or_create_ca(directory: &Path) -> anyhow::Result<Issuer<'static, KeyPair>> {
    let mut parameters = build_certificate_parameters("Tidemill private CA", Vec::new())?;
    parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    let certificate_path = directory.join(CA_CERTIFICATE_FILE);
    let key_path = directory.join(CA_KEY_FILE);
    if !certificate_path.exists() {
        let key = KeyPair::generate()?;
        write_private_file(&key_path, &key.serialize_pem())?;
        write_public_file(&certificate_path, &parameters.self_signed(&key)?.pem())?;
    }
    let key_pem =
        fs::read_to_string(&key_path).with_context(|| format!("cannot read {}", key_path.display()))?;
    Ok(Issuer::new(parameters, KeyPair::from_pem(&key_pem)?))
}

/// The validity period starts in 2000, because an edge may boot with a stale clock, and ends in 2099, because
/// there is no automatic renewal.
fn build_certificate_parameters(common_name: &str, hosts: Vec<String>) -> anyhow::Result<CertificateParams> {
    let mut parameters = CertificateParams::new(hosts)?;
    parameters.distinguished_name.push(DnType::CommonName, common_name);
    parameters.not_before = date_time_ymd(2000, 1, 1);
    parameters.not_after = date_time_ymd(2099, 1, 1);
    Ok(parameters)
}
