//! The addresses of the servers that services connect to.

use std::{fmt, str::FromStr, sync::Arc};

use rustls::ClientConfig;

use crate::tls;

const DEFAULT_MQTT_PORT: u16 = 1883;
const DEFAULT_MQTTS_PORT: u16 = 8883;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct HostPort {
    /// A name or an IP address. An IPv6 address includes its brackets.
    pub host: String,
    pub port: u16,
}

impl HostPort {
    /// Parses `HOST[:PORT]`. The host goes to the resolver unchanged, whereas a URL parser would refuse the zone
    /// of a link-local IPv6 address and percent-encode a name that is not ASCII.
    pub fn parse(text: &str, default_port: u16) -> Result<HostPort, String> {
        let (host, port) = match text.rsplit_once(':') {
            Some((host, port)) if !text.ends_with(']') => {
                let error = |_| format!("invalid port {port:?}: expected a number up to 65535");
                (host, port.parse().map_err(error)?)
            }
            _ => (text, default_port),
        };
        if host.is_empty() || host.contains(|c: char| c.is_whitespace() || "/?@".contains(c)) {
            return Err("invalid address: expected HOST or HOST:PORT".to_owned());
        }
        Ok(HostPort { host: host.to_owned(), port })
    }

    /// The host without the brackets of an IPv6 address.
    pub fn unbracketed_host(&self) -> &str {
        self.host.trim_matches(['[', ']'])
    }
}

impl fmt::Display for HostPort {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}:{}", self.host, self.port)
    }
}

/// Splits `[USER[:PASSWORD]@]ADDRESS` at the last `@`, and percent-decodes the user name and the password.
///
/// A URL parser would end the authority at an unescaped `/`, `?` or `#` in the password,
/// and return part of the credentials as the host, which error messages print.
pub fn split_credentials(text: &str) -> (Option<(String, String)>, &str) {
    let Some((credentials, address)) = text.rsplit_once('@') else { return (None, text) };
    let decode = |encoded| percent_encoding::percent_decode_str(encoded).decode_utf8_lossy().into_owned();
    let (user_name, password) = credentials.split_once(':').unwrap_or((credentials, ""));
    (Some((decode(user_name), decode(password))), address)
}

/// `mqtt://[USER:PASSWORD@]HOST[:PORT]`, or `mqtts://…` for TLS. `Display` and parse errors omit the credentials.
#[derive(Clone)]
pub struct BrokerUrl {
    pub address: HostPort,
    /// The user name and the password.
    pub credentials: Option<(String, String)>,
    pub tls: Option<Arc<ClientConfig>>,
}

impl BrokerUrl {
    /// `ca_pem` holds the trusted root certificates. `None` selects the system's.
    pub fn parse(text: &str, ca_pem: Option<&str>) -> Result<BrokerUrl, String> {
        let (tls, default_port, authority) = match text.split_once("://") {
            Some(("mqtt", authority)) => (None, DEFAULT_MQTT_PORT, authority),
            Some(("mqtts", authority)) => {
                let config = tls::build_client_config(ca_pem).map_err(|error| format!("{error:#}"))?;
                (Some(config), DEFAULT_MQTTS_PORT, authority)
            }
            _ => return Err("the broker URL must look like mqtt://HOST:PORT or mqtts://HOST:PORT".to_owned()),
        };
        let (credentials, address) = split_credentials(authority);
        // The inner error quotes the port, which is the password if the URL lacks `@HOST`.
        let address = HostPort::parse(address.trim_end_matches('/'), default_port)
            .map_err(|_| "the broker URL has an invalid host or port; expected mqtt://HOST:PORT")?;
        Ok(BrokerUrl { address, credentials, tls })
    }

    /// The user name, if it is a valid source name. The broker restricts a source to topics with its user name.
    pub fn source_name(&self) -> Option<String> {
        let (user_name, _) = self.credentials.as_ref()?;
        tidemill_core::validate_name_segment(user_name).is_ok().then(|| user_name.clone())
    }
}

impl Default for BrokerUrl {
    fn default() -> Self {
        let address = HostPort { host: "127.0.0.1".to_owned(), port: DEFAULT_MQTT_PORT };
        BrokerUrl { address, credentials: None, tls: None }
    }
}

impl FromStr for BrokerUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        BrokerUrl::parse(text, None)
    }
}

impl fmt::Display for BrokerUrl {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let scheme = if self.tls.is_some() { "mqtts" } else { "mqtt" };
        write!(formatter, "{scheme}://{}", self.address)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn broker_url_decodes_credentials_and_does_not_display_them() {
        for (encoded, expected) in [("p%40ss:w", "p@ss:w"), ("12/a?b#c@d", "12/a?b#c@d")] {
            let url: BrokerUrl = format!("mqtt://edge:{encoded}@[::1]/").parse().unwrap();
            assert_eq!(url.credentials, Some(("edge".to_owned(), expected.to_owned())));
            assert_eq!(url.to_string(), "mqtt://[::1]:1883");
        }
    }

    #[test]
    fn broker_url_errors_show_the_syntax_and_omit_the_password() {
        for text in ["localhost:1883", "http://me:hunter2@host", "mqtt://me:hunter2", "mqtt://me:hunter2@"] {
            let error = text.parse::<BrokerUrl>().err().unwrap();
            assert!(error.contains("mqtt://HOST:PORT") && !error.contains("hunter2"), "{text}: {error}");
        }
    }

    #[test]
    fn host_port_accepts_names_and_ip_addresses() {
        for (text, expected) in [
            ("Shed_1.lan", "Shed_1.lan:4223"),
            ("pi:80", "pi:80"),
            ("192.0.2.1:1", "192.0.2.1:1"),
            ("[::1]", "[::1]:4223"),
            ("[::1]:2", "[::1]:2"),
            ("[fe80::1%eth0]:2", "[fe80::1%eth0]:2"),
            ("küche.local", "küche.local:4223"),
        ] {
            assert_eq!(HostPort::parse(text, 4223).unwrap().to_string(), expected);
        }
    }

    #[test]
    fn host_port_rejects_invalid_syntax() {
        assert_eq!(
            HostPort::parse("pi:port", 1).unwrap_err(),
            "invalid port \"port\": expected a number up to 65535"
        );
        for text in ["", ":1", "pi:", "pi:65536", "pi/", "pi/path", "pi?query", "me@pi", "two words"] {
            assert!(HostPort::parse(text, 1).is_err(), "{text:?}");
        }
    }
}
