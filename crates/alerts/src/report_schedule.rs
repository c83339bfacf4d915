//! Emails each scheduled report once per period.

use anyhow::Context;
use jiff::civil::Date;
use lettre::message::{Attachment, MultiPart, SinglePart, header::ContentType};
use tidemill_core::Timestamp;
use tidemill_parsers::parse_period;
use tidemill_query::QueryEngine;
use tidemill_reports::{Report, ReportRequest};
use tidemill_runtime::run_blocking;
use tidemill_storage::ClockReading;

use crate::{email::Mailer, settings::ReportSchedule, store::AlertStore};

impl ReportSchedule {
    /// Sends the report of the latest completed period, unless it is not yet due or was already sent.
    pub(crate) async fn send_report_if_due(
        &self,
        engine: &QueryEngine,
        store: &AlertStore,
        mailer: &Mailer,
        reading: ClockReading,
    ) -> anyhow::Result<()> {
        // A step forward must not send the report of a period that has not ended.
        let now = reading.get_time_before_step().unwrap_or(reading.wall_time).min(reading.wall_time);
        let max_time = reading.wall_time.max(reading.known_time);
        let range = parse_period(&self.period, now, &self.time_zone)?;
        let due_at =
            self.time_zone.to_timestamp(self.get_local_date(range.to)?.to_datetime(self.send_time))?;
        if now < Timestamp::from_jiff(due_at) || store.is_report_sent(&self.name, range.to, max_time).await? {
            return Ok(());
        }
        let request = ReportRequest {
            title: self.name.clone(),
            selector: self.selector.clone(),
            thresholds: self.thresholds,
            range,
            time_zone: self.time_zone.clone(),
            tolerance: self.gap_tolerance,
        };
        let report = Report::generate(&engine.with_evaluation_time(now), &request).await?;
        let first_date = self.get_local_date(range.from)?;
        let subject = format!("{}, {first_date}: {}", self.name, report.format_headline());
        let attachment = Attachment::new(format!("report-{first_date}.csv"))
            .body(report.render_csv(), ContentType::parse("text/csv; charset=utf-8")?);
        let body =
            MultiPart::mixed().singlepart(SinglePart::html(report.render_html())).singlepart(attachment);
        let mailer = mailer.clone();
        let recipients = self.recipients.clone();
        run_blocking(move || mailer.send_email(&recipients, &subject, body))
            .await
            .context("cannot send email")?;
        Ok(store.record_report_sent(&self.name, range.to).await?)
    }

    fn get_local_date(&self, time: Timestamp) -> anyhow::Result<Date> {
        Ok(self.time_zone.to_datetime(time.to_jiff()?).date())
    }
}
