//! `tidemill edge enroll`: creates a user for a new edge, and a configuration file with its credentials.

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, anyhow, ensure};
use serde::Serialize;
use tidemill_runtime::files::write_private_file;
use tidemill_service::{
    address::HostPort,
    config::ConfigFile,
    flags::SecurityDirArgs,
    tls::certificate_matches_host,
    users::{Role, User, generate_password},
};

use crate::commands::{
    certs::CA_CERTIFICATE_FILE,
    user::{add_user, remove_user},
};

const DEFAULT_MQTTS_PORT: u16 = 8883;
const DEFAULT_SITE: &str = "office";

#[derive(clap::Args)]
pub struct EnrollArgs {
    /// The edge's user name, which is also its source name
    name: String,

    /// The host and port of the broker's TLS listener, as reached from the edge [default port: 8883]
    #[arg(long, value_name = "ADDR")]
    host: String,

    /// The site that the edge records [default: office]
    #[arg(long, value_name = "NAME")]
    site: Option<String>,

    /// The output file, or - for standard output [default: <NAME>.toml]
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,

    #[command(flatten)]
    security_directory: SecurityDirArgs,
}

/// The generated configuration file. The field names are configuration keys.
#[derive(Serialize)]
struct EdgeConfig {
    broker: String,
    site: String,
    /// The private CA's certificate in PEM. `None` if a public CA issued the server's certificate.
    ca: Option<String>,
}

impl EnrollArgs {
    pub fn run(self, config: &ConfigFile) -> anyhow::Result<()> {
        let name = self.name;
        let security_directory = self.security_directory.resolve(config)?;
        let address =
            HostPort::parse(&self.host, DEFAULT_MQTTS_PORT).map_err(|error| anyhow!("--host: {error}"))?;
        let host = address.unbracketed_host();
        ensure!(
            certificate_matches_host(&security_directory, host),
            "there is no certificate for {host}; create one with `tidemill certs --host {host}`"
        );
        let password = generate_password();
        let edge_config = EdgeConfig {
            broker: format!("mqtts://{name}:{password}@{address}"),
            site: self.site.or(config.site.clone()).unwrap_or_else(|| DEFAULT_SITE.to_owned()),
            ca: read_ca_certificate(&security_directory)?,
        };
        let contents = format!(
            "# Holds a password. Run: tidemill-edge --config {name}.toml\n{}",
            toml::to_string(&edge_config)?
        );
        let output_path = self.output.unwrap_or_else(|| format!("{name}.toml").into());
        let is_stdout = output_path.as_os_str() == "-";
        ensure!(
            is_stdout || !output_path.exists(),
            "{} exists; remove it or choose another --output",
            output_path.display()
        );

        let user = User::new(Role::Edge, Some(edge_config.site), Vec::new(), &password)?;
        add_user(&security_directory, &name, user)?;
        if is_stdout {
            return Ok(write!(io::stdout(), "{contents}")?);
        }
        if let Err(error) = write_private_file(&output_path, &contents) {
            // The file would have held the only copy of the password.
            remove_user(&security_directory, &name)?;
            return Err(
                error.context("nothing was enrolled; choose another --output, or - to print the file")
            );
        }
        Ok(writeln!(
            io::stdout(),
            "Copy {0} to the edge, and there run: tidemill-edge --config {0}",
            output_path.display()
        )?)
    }
}

fn read_ca_certificate(security_directory: &Path) -> anyhow::Result<Option<String>> {
    let path = security_directory.join(CA_CERTIFICATE_FILE);
    let certificate = path.exists().then(|| fs::read_to_string(&path));
    certificate.transpose().with_context(|| format!("cannot read {}", path.display()))
}
