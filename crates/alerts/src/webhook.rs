//! Posts notifications to a webhook.

use std::time::Instant;

use anyhow::anyhow;
use tidemill_service::{CancellationToken, tls};
use ureq::{
    Agent,
    tls::{Certificate, RootCerts, TlsConfig},
};

use crate::notification::{Notification, SEND_TIMEOUT, SendError, SendOutcome};

/// The HTTP statuses with which a webhook rejects the content of a notification.
const REJECTION_STATUSES: [u16; 3] = [400, 413, 422];

/// Posts `notifications` in order, until one fails, [`SEND_TIMEOUT`] has elapsed or `cancellation` is
/// cancelled. Blocks the thread.
pub(crate) fn post_notifications(
    notifications: &[Notification],
    url: &str,
    cancellation: &CancellationToken,
) -> SendOutcome {
    let agent = build_agent();
    let started_at = Instant::now();
    let mut completed_count = 0;
    let result = notifications
        .iter()
        .take_while(|_| started_at.elapsed() < SEND_TIMEOUT && !cancellation.is_cancelled())
        .try_for_each(|notification| {
            let result = post_notification(&agent, url, notification);
            // A rejected notification counts as completed, so that it does not block the later ones.
            completed_count += usize::from(!matches!(result, Err(SendError::Retryable(_))));
            result
        });
    SendOutcome { completed_count, result }
}

fn build_agent() -> Agent {
    let roots = tls::load_system_roots().into_iter().map(|root| Certificate::from_der(&root).to_owned());
    Agent::config_builder()
        .tls_config(TlsConfig::builder().root_certs(RootCerts::from(roots)).build())
        .timeout_global(Some(SEND_TIMEOUT))
        .max_redirects(0)
        .http_status_as_error(false)
        .build()
        .into()
}

fn post_notification(agent: &Agent, url: &str, notification: &Notification) -> Result<(), SendError> {
    let body = serde_json::to_vec(notification).map_err(anyhow::Error::from)?;
    let status = agent.post(url).content_type("application/json").send(body).map_err(redact_error)?.status();
    if status.is_success() {
        Ok(())
    } else if REJECTION_STATUSES.contains(&status.as_u16()) {
        Err(SendError::Rejected { status: status.as_u16() })
    } else {
        Err(anyhow!("the webhook responded with HTTP status {status}").into())
    }
}

/// Replaces the messages that may quote the webhook's URL, which can contain a token.
fn redact_error(error: ureq::Error) -> anyhow::Error {
    match error {
        ureq::Error::Io(error) => anyhow!(error),
        ureq::Error::Timeout(_) => anyhow!("the webhook did not respond within {SEND_TIMEOUT:?}"),
        ureq::Error::HostNotFound => anyhow!("the webhook's host name cannot be resolved"),
        _ => anyhow!("the connection to the webhook failed"),
    }
}
