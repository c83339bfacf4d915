//! A blocking client for the HTTP API.

use std::{
    io::{self, BufReader, Read},
    net::SocketAddr,
    time::Duration,
};

use anyhow::{Context, anyhow, bail};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde::de::DeserializeOwned;
use tidemill_api::{DAMAGE_HEADER, ErrorResponse, SeriesRow};
use tidemill_service::{address::split_credentials, get_local_connect_address, tls};
use ureq::{
    Agent, BodyReader, RequestBuilder,
    http::StatusCode,
    tls::{Certificate, RootCerts, TlsConfig},
    typestate::WithoutBody,
};
use url::Url;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
const RESPONSE_TIMEOUT: Duration = Duration::from_mins(10);

/// The name-value pairs of a query string. A name may occur more than once.
pub type QueryParameters<'a> = Vec<(&'a str, &'a str)>;

/// A response with status 500, which the API sends for damaged data.
#[derive(Debug)]
pub struct ServerError(String);

impl std::fmt::Display for ServerError {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for ServerError {}

pub struct ApiClient {
    /// Has no credentials, so that error messages can include it, and no trailing slash.
    base_url: String,
    /// The value of the `Authorization` header.
    authorization: Option<String>,
    agent: Agent,
}

impl ApiClient {
    /// `ca_pem` holds the root certificates to trust for an `https` URL. The default is the system's roots.
    pub fn new(url: &str, ca_pem: Option<&str>) -> anyhow::Result<ApiClient> {
        // The URL may contain a password, so the error does not quote it.
        const INVALID_URL: &str = "the API's URL must look like http://HOST:PORT or https://HOST:PORT";
        let (scheme, remainder) = url
            .split_once("://")
            .filter(|(scheme, _)| ["http", "https"].contains(scheme))
            .context(INVALID_URL)?;
        // Unlike a URL parser, this accepts a password that contains an unescaped `/`, `?` or `#`.
        let (credentials, location) = split_credentials(remainder);
        let base_url = Url::parse(&format!("{scheme}://{location}")).context(INVALID_URL)?;

        let mut agent_config = Agent::config_builder()
            .proxy(None)
            .http_status_as_error(false)
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_recv_response(Some(RESPONSE_TIMEOUT));
        if base_url.scheme() == "https" {
            let roots = tls::load_root_certificates(ca_pem)?;
            let roots =
                RootCerts::from(roots.into_iter().map(|root| Certificate::from_der(&root).to_owned()));
            agent_config = agent_config.tls_config(TlsConfig::builder().root_certs(roots).build());
        }
        Ok(ApiClient {
            base_url: base_url.as_str().trim_end_matches('/').to_owned(),
            authorization: credentials.map(|(user, password)| {
                format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}")))
            }),
            agent: agent_config.build().into(),
        })
    }

    /// A client for the service on this host that listens on `listen_address`.
    pub fn for_local_service(listen_address: SocketAddr) -> anyhow::Result<ApiClient> {
        ApiClient::new(&format!("http://{}", get_local_connect_address(listen_address)), None)
    }

    /// Returns the response body as a stream. Reading a truncated body fails.
    pub fn get_stream(&self, path: &str, parameters: &[(&str, &str)]) -> anyhow::Result<impl Read + use<>> {
        self.send_request(self.agent.get(self.format_url(path, parameters)?))
    }

    pub fn get_text(&self, path: &str, parameters: &[(&str, &str)]) -> anyhow::Result<String> {
        Ok(io::read_to_string(self.get_stream(path, parameters)?)?)
    }

    pub fn get_json<T: DeserializeOwned>(
        &self,
        path: &str,
        parameters: &[(&str, &str)],
    ) -> anyhow::Result<T> {
        decode_json(path, self.get_stream(path, parameters)?)
    }

    /// Sends a `DELETE` request and decodes its JSON response.
    pub fn send_delete<T: DeserializeOwned>(
        &self,
        path: &str,
        parameters: &[(&str, &str)],
    ) -> anyhow::Result<T> {
        decode_json(path, self.send_request(self.agent.delete(self.format_url(path, parameters)?))?)
    }

    pub fn list_series(&self, parameters: &[(&str, &str)]) -> anyhow::Result<Vec<SeriesRow>> {
        self.get_json("/api/v1/series", parameters)
    }

    fn format_url(&self, path: &str, parameters: &[(&str, &str)]) -> anyhow::Result<String> {
        let mut url = Url::parse(&format!("{}{path}", self.base_url))?;
        if !parameters.is_empty() {
            url.query_pairs_mut().extend_pairs(parameters);
        }
        Ok(url.into())
    }

    /// Returns the body of a 2xx response. Any other status is an error with the server's message.
    fn send_request(&self, mut request: RequestBuilder<WithoutBody>) -> anyhow::Result<BodyReader<'static>> {
        if let Some(authorization) = &self.authorization {
            request = request.header("Authorization", authorization);
        }
        let to_transport_error =
            |error: ureq::Error| anyhow!("cannot reach {}: {}", self.base_url, error.into_io());
        let mut response = request.call().map_err(to_transport_error)?;
        let status = response.status();
        if status.is_success() {
            if let Some(names) = response.headers().get(DAMAGE_HEADER).and_then(|names| names.to_str().ok()) {
                eprintln!("The result has gaps for damaged data of {names}; run `tidemill check`.");
            }
            return Ok(response.into_body().into_reader());
        }
        let body = response.body_mut().read_to_string().map_err(to_transport_error)?;
        let message = serde_json::from_str::<ErrorResponse>(&body).map_or(body, |response| response.error);
        let hint = if status == StatusCode::UNAUTHORIZED {
            ", with --api http://NAME:PASSWORD@HOST:PORT"
        } else {
            ""
        };
        let message = format!("{} returned {status}: {}{hint}", self.base_url, message.trim_end());
        if status == StatusCode::INTERNAL_SERVER_ERROR {
            Err(ServerError(message).into())
        } else {
            bail!(message)
        }
    }
}

fn decode_json<T: DeserializeOwned>(path: &str, body: impl Read) -> anyhow::Result<T> {
    serde_json::from_reader(BufReader::new(body)).with_context(|| format!("invalid response from {path}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn request_url_keeps_path_prefix_and_omits_credentials() {
        let client = ApiClient::new("http://ada:p/s%40s@localhost:81/proxy/", None).unwrap();
        let url = client.format_url("/api/v1/bins", &[("series", "a/b c/t"), ("tz", "+01:00")]).unwrap();
        assert_eq!(url, "http://localhost:81/proxy/api/v1/bins?series=a%2Fb+c%2Ft&tz=%2B01%3A00");
        assert_eq!(client.authorization, Some(format!("Basic {}", BASE64_STANDARD.encode("ada:p/s@s"))));
    }

    #[test]
    fn invalid_url_error_omits_password() {
        for url in ["ftp://ada:hunter2@localhost", "http://ada:hunter2@localhost:port", "localhost:8080"] {
            let message = format!("{:#}", ApiClient::new(url, None).err().unwrap());
            assert!(message.contains("http://HOST:PORT") && !message.contains("hunter2"), "{message}");
        }
    }
}
