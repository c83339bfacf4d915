//! Arguments that select series and a time range, for the commands that query the API.

use crate::api_client::QueryParameters;

#[derive(clap::Args)]
pub struct SelectionArgs {
    /// Series names, or patterns such as hotel/*/temperature [default: all series]
    #[arg(value_name = "SERIES")]
    positional_series: Vec<String>,

    /// A series name or pattern, as an alternative to the positional argument; repeatable
    #[arg(long, visible_alias = "match")]
    series: Vec<String>,

    /// Select only series with this label, such as floor=3; repeatable
    #[arg(long = "label", value_name = "NAME=VALUE")]
    labels: Vec<String>,

    /// The start of the range (inclusive): RFC 3339, epoch milliseconds, or a relative time such as -2h
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    pub from: Option<String>,

    /// The end of the range (exclusive)
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    pub to: Option<String>,

    /// The time zone of day boundaries, which are otherwise in UTC; required for a time without a UTC offset
    #[arg(long = "tz", visible_alias = "timezone", value_name = "ZONE", allow_hyphen_values = true)]
    pub time_zone: Option<String>,
}

impl SelectionArgs {
    /// Returns the API parameters `series`, `match` and `label`.
    pub fn to_series_parameters(&self) -> QueryParameters<'_> {
        let selectors = self.positional_series.iter().chain(&self.series).map(|selector| {
            let has_all_segments = selector.split('/').count() == 3;
            (if has_all_segments { "series" } else { "match" }, selector.as_str())
        });
        selectors.chain(self.labels.iter().map(|label| ("label", label.as_str()))).collect()
    }

    /// Returns the series parameters followed by `from`, `to` and `tz`.
    pub fn to_parameters(&self) -> QueryParameters<'_> {
        let range = [("from", &self.from), ("to", &self.to), ("tz", &self.time_zone)];
        [self.to_series_parameters(), collect_present_parameters(range)].concat()
    }
}

/// Converts optional flags to API parameters, omitting the flags that were not set.
pub fn collect_present_parameters<'a>(
    flags: impl IntoIterator<Item = (&'a str, &'a Option<String>)>,
) -> QueryParameters<'a> {
    flags.into_iter().filter_map(|(name, value)| Some((name, value.as_deref()?))).collect()
}
