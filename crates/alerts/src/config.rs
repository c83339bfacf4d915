//! Parses and validates the configuration's `[[alert]]`, `[[report]]` and `[notify]` tables.

use std::{collections::HashSet, path::PathBuf};

use anyhow::{Context, anyhow, bail};
use jiff::civil::Time;
use lettre::{SmtpTransport, message::Mailbox};
use serde::Deserialize;
use tidemill_core::{DurationMs, Labels, MINUTE, thresholds::Thresholds, validate_name_segment};
use tidemill_parsers::{DurationError, parse_duration, parse_time_zone};
use tidemill_query::Selector;
use tidemill_service::{
    config::ConfigFile,
    config_error::{WithKeyPath, ensure_setting},
    secrets::read_secret,
};

use crate::{
    email::Mailer,
    notification::{Channel, SEND_TIMEOUT},
    settings::{AlertSettings, Condition, ReportSchedule, Rule},
};

const DEFAULT_OUT_OF_RANGE_DURATION: DurationMs = MINUTE;
const DEFAULT_REPORT_SEND_TIME: Time = Time::constant(7, 0, 0, 0);
const REPORT_PERIODS: [&str; 3] = ["yesterday", "last-week", "last-month"];

impl AlertSettings {
    /// Returns `None` if the process has no configuration file.
    pub fn read(config_file: &ConfigFile) -> anyhow::Result<Option<AlertSettings>> {
        let sections: Option<Sections> = config_file.parse_sections()?;
        let settings = sections.map(|sections| sections.into_settings(config_file));
        settings.transpose().map_err(|error| config_file.add_error_location(error))
    }
}

#[derive(Deserialize)]
pub(crate) struct Sections {
    #[serde(default, rename = "alert")]
    rules: Vec<RuleConfig>,
    #[serde(default, rename = "report")]
    reports: Vec<ReportConfig>,
    #[serde(default)]
    notify: NotifyConfig,
}

impl Sections {
    pub fn into_settings(self, config_file: &ConfigFile) -> anyhow::Result<AlertSettings> {
        let webhook_url =
            self.notify.read_webhook_url(config_file).context("[notify]").with_key_path("notify")?;
        let mailer = self.notify.build_mailer(config_file).context("[notify]").with_key_path("notify")?;
        let mut settings =
            AlertSettings { rules: Vec::new(), report_schedules: Vec::new(), webhook_url, mailer };
        let channels = settings.list_channels();
        let mut table_names = HashSet::new();
        let mut ensure_unique = |table_name: &String| {
            ensure_setting(table_names.insert(table_name.clone()), "name", "name must be unique")
        };
        for (index, config) in self.rules.into_iter().enumerate() {
            let table_name = format!("[[alert]] {:?}", config.name);
            let rule = ensure_unique(&table_name).and_then(|()| config.into_rule(&channels));
            settings.rules.push(rule.context(table_name).with_key_path(index).with_key_path("alert")?);
        }
        for (index, config) in self.reports.into_iter().enumerate() {
            let table_name = format!("[[report]] {:?}", config.name);
            let schedule = ensure_unique(&table_name)
                .and_then(|()| config.into_schedule(settings.mailer.as_ref()))
                .context(table_name);
            settings.report_schedules.push(schedule.with_key_path(index).with_key_path("report")?);
        }
        Ok(settings)
    }
}

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
struct ConfigDuration(DurationMs);

impl TryFrom<String> for ConfigDuration {
    type Error = DurationError;

    fn try_from(text: String) -> Result<ConfigDuration, DurationError> {
        parse_duration(&text).map(ConfigDuration)
    }
}

#[derive(Debug, Deserialize)]
#[serde(untagged, expecting = "a pattern or a list of patterns")]
enum Patterns {
    Single(String),
    List(Vec<String>),
}

impl Patterns {
    fn to_selector(&self, labels: &Labels) -> Selector {
        match self {
            Patterns::Single(pattern) => Selector::from_patterns(std::slice::from_ref(pattern), labels),
            Patterns::List(patterns) => Selector::from_patterns(patterns, labels),
        }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RuleConfig {
    name: String,
    #[serde(rename = "match")]
    patterns: Patterns,
    #[serde(default, rename = "where")]
    labels: Labels,
    below: Option<f64>,
    above: Option<f64>,
    #[serde(rename = "for")]
    out_of_range_duration: Option<ConfigDuration>,
    hysteresis: Option<f64>,
    silent: Option<ConfigDuration>,
    open: Option<ConfigDuration>,
    backlog: Option<ConfigDuration>,
    #[serde(rename = "notify")]
    channels: Option<Vec<Channel>>,
}

impl RuleConfig {
    fn into_rule(self, configured_channels: &[Channel]) -> anyhow::Result<Rule> {
        validate_name_segment(&self.name).with_key_path("name")?;
        let (condition, duration) = self.parse_condition()?;
        let channels = self.channels.unwrap_or_else(|| configured_channels.to_vec());
        if let Some(channel) = channels.iter().find(|channel| !configured_channels.contains(channel)) {
            let channel_name = channel.display_name();
            return Err(anyhow!("notify includes {channel_name}, which is not configured in [notify]"))
                .with_key_path("notify");
        }
        let selector = self.patterns.to_selector(&self.labels);
        Ok(Rule { name: self.name, selector, condition, duration, channels })
    }

    /// Returns the condition, and how long it must be true before the alert fires.
    fn parse_condition(&self) -> anyhow::Result<(Condition, DurationMs)> {
        let has_thresholds = self.below.or(self.above).is_some();
        if !has_thresholds && (self.out_of_range_duration.is_some() || self.hysteresis.is_some()) {
            let key = if self.out_of_range_duration.is_some() { "for" } else { "hysteresis" };
            return Err(anyhow!("the key {key:?} requires below or above")).with_key_path(key);
        }
        match (has_thresholds, self.silent, self.open, self.backlog) {
            (true, None, None, None) => {
                let thresholds = parse_thresholds(self.below, self.above)?;
                let hysteresis = self.hysteresis.unwrap_or(0.0);
                let recovery_thresholds =
                    Thresholds { below: thresholds.below + hysteresis, above: thresholds.above - hysteresis };
                ensure_setting(
                    hysteresis >= 0.0 && recovery_thresholds.below <= recovery_thresholds.above,
                    "hysteresis",
                    format!("hysteresis must be between 0 and (above - below) / 2, but is {hysteresis}"),
                )?;
                let duration =
                    self.out_of_range_duration.map_or(DEFAULT_OUT_OF_RANGE_DURATION, |duration| duration.0);
                Ok((Condition::OutOfRange { thresholds, recovery_thresholds }, duration))
            }
            (false, Some(duration), None, None) => Ok((Condition::Silent, duration.0)),
            (false, None, Some(duration), None) => Ok((Condition::Open, duration.0)),
            (false, None, None, Some(duration)) => Ok((Condition::Backlog, duration.0)),
            _ => bail!(
                "exactly one condition is required: below and/or above, or one of silent, open and backlog"
            ),
        }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ReportConfig {
    name: String,
    #[serde(rename = "match")]
    patterns: Patterns,
    #[serde(default, rename = "where")]
    labels: Labels,
    below: Option<f64>,
    above: Option<f64>,
    #[serde(rename = "tolerance")]
    gap_tolerance: Option<ConfigDuration>,
    #[serde(rename = "timezone")]
    time_zone: String,
    #[serde(rename = "at")]
    send_time: Option<Time>,
    period: Option<String>,
    #[serde(rename = "to")]
    recipients: Option<Vec<String>>,
}

impl ReportConfig {
    fn into_schedule(self, mailer: Option<&Mailer>) -> anyhow::Result<ReportSchedule> {
        let time_zone = parse_time_zone(&self.time_zone).with_key_path("timezone")?;
        let period = self.period.unwrap_or_else(|| "yesterday".to_owned());
        ensure_setting(
            REPORT_PERIODS.contains(&period.as_str()),
            "period",
            format!("period must be yesterday, last-week or last-month, but is {period:?}"),
        )?;
        let mailer = mailer.context("a scheduled report needs smtp in [notify]")?;
        let recipients = match &self.recipients {
            Some(addresses) => parse_mailboxes(addresses).with_key_path("to")?,
            None => mailer.default_recipients.clone(),
        };
        if recipients.is_empty() {
            bail!("the report has no recipients; set the key \"to\" here or in [notify]");
        }
        let thresholds = match (self.below, self.above) {
            (None, None) => Thresholds::UNBOUNDED,
            (below, above) => parse_thresholds(below, above)?,
        };
        Ok(ReportSchedule {
            name: self.name,
            selector: self.patterns.to_selector(&self.labels),
            thresholds,
            gap_tolerance: self.gap_tolerance.map_or(0, |tolerance| tolerance.0),
            time_zone,
            send_time: self.send_time.unwrap_or(DEFAULT_REPORT_SEND_TIME),
            period,
            recipients,
        })
    }
}

/// Errors never quote the webhook URL or the SMTP URL, since both can contain a secret.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct NotifyConfig {
    webhook: Option<String>,
    webhook_file: Option<PathBuf>,
    smtp: Option<String>,
    smtp_file: Option<PathBuf>,
    #[serde(rename = "from")]
    sender: Option<String>,
    #[serde(rename = "to")]
    recipients: Vec<String>,
}

impl NotifyConfig {
    fn read_webhook_url(&self, config_file: &ConfigFile) -> anyhow::Result<Option<String>> {
        let key = if self.webhook.is_some() { "webhook" } else { "webhook_file" };
        let secret_path = self.webhook_file.as_ref().map(|path| config_file.resolve_relative_path(path));
        let url = read_secret(&self.webhook, &secret_path).with_key_path(key)?;
        let is_http_url = |url: &String| {
            url.parse::<ureq::http::Uri>().is_ok_and(|uri| matches!(uri.scheme_str(), Some("http" | "https")))
        };
        ensure_setting(
            url.as_ref().is_none_or(is_http_url),
            key,
            "webhook must be an http:// or https:// URL",
        )?;
        Ok(url)
    }

    fn build_mailer(&self, config_file: &ConfigFile) -> anyhow::Result<Option<Mailer>> {
        let key = if self.smtp.is_some() { "smtp" } else { "smtp_file" };
        let secret_path = self.smtp_file.as_ref().map(|path| config_file.resolve_relative_path(path));
        let Some(mut url) = read_secret(&self.smtp, &secret_path).with_key_path(key)? else {
            return Ok(None);
        };
        // Without a `tls` parameter, lettre would send the credentials of an smtp:// URL unencrypted.
        if url.contains('@') && !url.contains('?') {
            url.push_str("?tls=required");
        }
        let transport_builder = SmtpTransport::from_url(&url)
            .map_err(|_| anyhow!("smtp must look like smtps://USER:PASSWORD@HOST"))
            .with_key_path(key)?;
        let sender = self.sender.as_deref().context("smtp needs a from address").with_key_path(key)?;
        Ok(Some(Mailer {
            transport: transport_builder.timeout(Some(SEND_TIMEOUT)).build(),
            sender: parse_mailbox(sender).with_key_path("from")?,
            default_recipients: parse_mailboxes(&self.recipients).with_key_path("to")?,
        }))
    }
}

fn parse_mailbox(address: &str) -> anyhow::Result<Mailbox> {
    address.parse().with_context(|| format!("cannot parse the address {address:?}"))
}

fn parse_mailboxes(addresses: &[String]) -> anyhow::Result<Vec<Mailbox>> {
    addresses.iter().map(|address| parse_mailbox(address)).collect()
}

fn parse_thresholds(below: Option<f64>, above: Option<f64>) -> anyhow::Result<Thresholds> {
    let key = if below.is_some() { "below" } else { "above" };
    Thresholds::new(below, above).map_err(anyhow::Error::msg).with_key_path(key)
}
