//! Sends email through an SMTP server. All functions block the thread.

use anyhow::anyhow;
use lettre::{
    Message, SmtpTransport, Transport,
    message::{Mailbox, MultiPart, SinglePart},
};
use tidemill_core::{SECOND, format_rfc3339};
use tracing::warn;

use crate::notification::Notification;

const MAX_NOTIFICATIONS_PER_EMAIL: usize = 1000;

#[derive(Clone)]
pub(crate) struct Mailer {
    pub transport: SmtpTransport,
    pub sender: Mailbox,
    pub default_recipients: Vec<Mailbox>,
}

impl Mailer {
    /// Sends all `notifications` in one email, so that a site-wide outage does not send one per series.
    pub fn send_notifications(&self, notifications: &[Notification]) -> anyhow::Result<()> {
        let subject = match notifications {
            [notification] => notification.text.clone(),
            _ => format!("{} notices from Tidemill", notifications.len()),
        };
        let format_line = |notification: &Notification| {
            format!("{}  {}\n", format_rfc3339(notification.created_at.floor_to(SECOND)), notification.text)
        };
        let mut text: String =
            notifications.iter().take(MAX_NOTIFICATIONS_PER_EMAIL).map(format_line).collect();
        if notifications.len() > MAX_NOTIFICATIONS_PER_EMAIL {
            text.push_str("The dashboard has the rest.\n");
        }
        let body = MultiPart::mixed().singlepart(SinglePart::plain(text));
        self.send_email(&self.default_recipients, &subject, body)
    }

    /// Succeeds if the server accepts the email for at least one of `recipients`.
    pub fn send_email(&self, recipients: &[Mailbox], subject: &str, body: MultiPart) -> anyhow::Result<()> {
        let builder = Message::builder()
            .from(self.sender.clone())
            .subject(subject.replace(char::is_control, " "))
            .message_id(None);
        let builder = recipients.iter().cloned().fold(builder, |builder, recipient| builder.to(recipient));
        match self.transport.send(&builder.multipart(body.clone())?) {
            // One rejected recipient fails the whole SMTP transaction, so retry each recipient separately.
            Err(error) if error.is_permanent() && recipients.len() > 1 => {
                warn!("api: the SMTP server rejected a recipient or the message: {error}");
                recipients
                    .chunks(1)
                    .map(|recipient| self.send_email(recipient, subject, body.clone()))
                    .fold(Err(anyhow!("{error}")), Result::or)
            }
            result => result.map(drop).map_err(|error| anyhow!("{error}")),
        }
    }
}
