//! `tidemill delete`.

use anyhow::Context;
use tidemill_admin::{Actor, DeleteTarget};
use tidemill_core::{TimeRange, Timestamp, VALID_TIME_RANGE, format_rfc3339};
use tidemill_parsers::{parse_time_zone, parse_timestamp};
use tidemill_runtime::Clock;
use tidemill_service::config::ConfigFile;

use crate::{
    args::StorageArgs,
    terminal::{confirm_action, print_line},
};

#[derive(clap::Args)]
pub struct DeleteArgs {
    /// A site, site/device or site/device/metric; * is a wildcard within one segment
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pattern: String,

    /// The start of the range to delete (inclusive); an event is deleted if it starts in the range
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    from: Option<String>,

    /// The end of the range to delete (exclusive)
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    to: Option<String>,

    /// The time zone of times without a UTC offset
    #[arg(long = "tz", visible_alias = "timezone", value_name = "ZONE", allow_hyphen_values = true)]
    time_zone: Option<String>,

    /// Skip the confirmation prompt
    #[arg(long = "yes")]
    is_confirmed: bool,

    #[command(flatten)]
    storage: StorageArgs,
}

impl DeleteArgs {
    pub async fn run(self, config: &ConfigFile, clock: Clock) -> anyhow::Result<()> {
        let range = self.parse_range(clock.now())?;
        let admin = self.storage.open_admin(config, clock)?;
        let delete = admin.plan_delete(DeleteTarget::Pattern(self.pattern), range).await?;

        print_line(&delete.series().iter().map(|name| format!("{name}\n")).collect::<String>())?;
        let description = describe_deletion(delete.series().len(), range);
        if !self.is_confirmed {
            confirm_action(&format!("delete {description} permanently")).await?;
        }
        admin.execute(&Actor::CommandLine, delete).await?;
        print_line(&format!("Deleted {description}."))
    }

    fn parse_range(&self, now: Timestamp) -> anyhow::Result<TimeRange> {
        let time_zone = self.time_zone.as_deref().map(parse_time_zone).transpose()?;
        let parse_bound = |text: &Option<String>, default| {
            text.as_ref().map_or(Ok(default), |text| parse_timestamp(text, now, time_zone.as_ref()))
        };
        let from = parse_bound(&self.from, VALID_TIME_RANGE.from)?;
        let to = parse_bound(&self.to, VALID_TIME_RANGE.to)?;
        TimeRange { from, to }.intersect(VALID_TIME_RANGE).with_context(|| {
            format!(
                "--from must be earlier than --to (from={}, to={})",
                format_rfc3339(from),
                format_rfc3339(to)
            )
        })
    }
}

/// Describes what is deleted: entire series, or only their readings if `range` has a bound.
fn describe_deletion(series_count: usize, range: TimeRange) -> String {
    if range == VALID_TIME_RANGE {
        return format!("{series_count} series");
    }
    let mut description = format!("the readings of {series_count} series");
    if range.from != VALID_TIME_RANGE.from {
        description += &format!(" from {}", format_rfc3339(range.from));
    }
    if range.to != VALID_TIME_RANGE.to {
        description += &format!(" up to {}", format_rfc3339(range.to));
    }
    description
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn range_deletion_is_described_as_a_deletion_of_readings() {
        assert_eq!(describe_deletion(2, VALID_TIME_RANGE), "2 series");
        let to = Timestamp::from_millis(1_800_000_000_000);
        let expected = format!("the readings of 1 series up to {}", format_rfc3339(to));
        assert_eq!(describe_deletion(1, TimeRange { to, ..VALID_TIME_RANGE }), expected);
    }
}
