//! `tidemill rejects`. It reads the store directly, so no route or topic exposes a rejected payload.

use std::collections::BTreeMap;

use anyhow::ensure;
use serde_json::{Value, json};
use tidemill_admin::{Actor, Admin, DiscardRejects, RejectConverter, RetryRejects, RetryResult};
use tidemill_core::{
    Event, Point, SeriesKind, SeriesName, SeriesPattern, Timestamp, format_rfc3339,
    reject::{KeptColumn, KeptReject, RejectContent},
};
use tidemill_gateway::{RetryConverter, Settings};
use tidemill_runtime::Clock;
use tidemill_service::{config::ConfigFile, flags::SecurityDirArgs, users::UserRegistry};
use tidemill_storage::{Evictions, MAX_KEPT_BYTES, Storage};
use tidemill_wire::topic::filter_covers;

use crate::{
    args::StorageArgs,
    terminal::{confirm_action, format_bytes, format_table, print_line},
};

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct RejectsArgs {
    #[command(subcommand)]
    subcommand: Option<RejectsSubcommand>,
    #[command(flatten)]
    selection: RejectSelectionArgs,
    /// Print each reject in full, as JSON
    #[arg(long = "json")]
    is_json: bool,
}

#[derive(clap::Subcommand)]
enum RejectsSubcommand {
    /// Stores the rejects whose cause is fixed, with their original times; the others stay
    #[command(after_help = "Example:\n  tidemill rejects retry --series lab/fridge --config tidemill.toml")]
    Retry {
        #[command(flatten)]
        selection: RejectSelectionArgs,
        /// Store readings that a writer rejected for their name, kind or unit in this series instead
        #[arg(long = "into", value_name = "SERIES", requires = "series_pattern")]
        new_name: Option<SeriesName>,
    },

    /// Deletes rejects without storing them
    #[command(after_help = "Example:\n  tidemill rejects discard --topic 'tele/old-plug/#'")]
    Discard {
        #[command(flatten)]
        selection: RejectSelectionArgs,
        /// Skip the confirmation prompt
        #[arg(long = "yes")]
        is_confirmed: bool,
    },
}

#[derive(clap::Args)]
struct RejectSelectionArgs {
    /// Select the rejects of a site, site/device or site/device/metric; * is a wildcard within one segment
    #[arg(long = "series", value_name = "PATTERN")]
    series_pattern: Option<String>,

    /// Select the rejects whose topic matches this MQTT filter
    #[arg(long = "topic", value_name = "FILTER")]
    topic_filter: Option<String>,

    /// Select all rejects, which is the default
    #[arg(long = "all", conflicts_with_all = ["series_pattern", "topic_filter"])]
    selects_all: bool,

    #[command(flatten)]
    storage: StorageArgs,

    #[command(flatten)]
    security_directory: SecurityDirArgs,
}

/// The selected rejects of one store, and their conversion.
struct RejectSelection {
    series_pattern: Option<SeriesPattern>,
    topic_filter: Option<String>,
    converter: RetryConverter,
    new_name: Option<SeriesName>,
}

impl RejectConverter for RejectSelection {
    fn is_selected(&self, reject: &KeptReject) -> bool {
        self.topic_filter.as_ref().is_none_or(|filter| filter_covers(filter, &reject.topic))
            && self.series_pattern.as_ref().is_none_or(|pattern| {
                self.converter
                    .list_series(reject)
                    .iter()
                    .any(|name| name == pattern.as_str() || pattern.matches(name))
            })
    }

    fn convert_reject(&mut self, reject: &KeptReject) -> Vec<KeptReject> {
        self.converter.convert_reject(reject, self.new_name.as_ref())
    }
}

impl RejectSelectionArgs {
    async fn open_selection(
        self,
        config: &ConfigFile,
        clock: Clock,
    ) -> anyhow::Result<(Storage, RejectSelection)> {
        let storage = self.storage.open_storage(config, clock)?;
        eprintln!("Using {}.", storage.name());
        let users = UserRegistry::watch_directory(&self.security_directory.resolve(config)?)?;
        let stored_series = storage.catalog().list_series(&SeriesPattern::new("*")).await?;
        let series_kinds = stored_series.into_iter().map(|series| (series.name, series.kind));
        let selection = RejectSelection {
            series_pattern: self.series_pattern.as_deref().map(SeriesPattern::new),
            topic_filter: self.topic_filter,
            converter: RetryConverter::new(Settings::read_for_retry(config)?.as_ref(), users, series_kinds),
            new_name: None,
        };
        Ok((storage, selection))
    }
}

impl RejectsArgs {
    pub async fn run(self, config: &ConfigFile, clock: Clock) -> anyhow::Result<()> {
        match self.subcommand {
            None => {
                let (storage, selection) = self.selection.open_selection(config, clock).await?;
                let rejects = list_selected(&storage, &selection).await?;
                let evictions = storage.kept_rejects().get_evictions().await?;
                if self.is_json {
                    let rejects = Vec::from_iter(rejects.iter().map(encode_reject));
                    return print_line(&json!({ "rejects": rejects, "evicted": evictions }).to_string());
                }
                print_line(
                    &(format_rejects(&rejects, "No rejects are kept.") + &describe_evictions(evictions)),
                )
            }
            Some(RejectsSubcommand::Retry { selection, new_name }) => {
                let (storage, selection) = selection.open_selection(config, clock.clone()).await?;
                let retry = RetryRejects { converter: RejectSelection { new_name, ..selection } };
                let result = Admin::new(storage, clock).execute(&Actor::CommandLine, retry).await?;
                print_line(&describe_retry(&result))?;
                ensure!(
                    !result.has_skipped_rejects,
                    "another process changed some rejects meanwhile; run the command again"
                );
                Ok(())
            }
            Some(RejectsSubcommand::Discard { selection, is_confirmed }) => {
                let (storage, selection) = selection.open_selection(config, clock.clone()).await?;
                let rejects = list_selected(&storage, &selection).await?;
                print_line(&format_rejects(&rejects, "No rejects are selected."))?;
                if !is_confirmed && !rejects.is_empty() {
                    confirm_action(&format!("discard {} rejects permanently", rejects.len())).await?;
                }
                let discard =
                    DiscardRejects { is_selected: move |reject: &KeptReject| selection.is_selected(reject) };
                let count = Admin::new(storage, clock).execute(&Actor::CommandLine, discard).await?;
                print_line(&format!("Discarded {count} rejects."))
            }
        }
    }
}

async fn list_selected(storage: &Storage, selection: &RejectSelection) -> anyhow::Result<Vec<KeptReject>> {
    let documents = storage.kept_rejects().list_documents().await?;
    let rejects = documents.into_iter().flat_map(|document| document.rejects);
    let mut selected = Vec::from_iter(rejects.filter(|reject| selection.is_selected(reject)));
    selected.sort_by_key(|reject| reject.received_at);
    Ok(selected)
}

/// Formats one row for each topic, series, login and reason.
fn format_rejects(rejects: &[KeptReject], empty_message: &str) -> String {
    let mut arrivals_by_cause: BTreeMap<[&str; 4], Vec<Timestamp>> = BTreeMap::new();
    for reject in rejects {
        let login = reject.publisher.as_ref().map_or("", |publisher| &publisher.login);
        for cause in &reject.causes {
            let key = [reject.topic.as_str(), &cause.series, login, &cause.reason];
            arrivals_by_cause.entry(key).or_default().push(reject.received_at);
        }
    }
    let rows = arrivals_by_cause.into_iter().map(|([topic, series, login, reason], arrivals)| {
        let [first, last] = [arrivals.iter().min(), arrivals.iter().max()]
            .map(|time| time.copied().map(format_rfc3339).unwrap_or_default());
        let count = arrivals.len().to_string();
        [topic, series, login, &count, &first, &last, reason].map(str::to_owned).to_vec()
    });
    format_table(&["TOPIC", "SERIES", "LOGIN", "COUNT", "FIRST", "LAST", "REASON"], rows, empty_message)
}

fn describe_evictions(Evictions { count, byte_count, time }: Evictions) -> String {
    let Some(time) = time else { return String::new() };
    format!(
        "\n{count} rejects ({}) were evicted, most recently at {}, because only {} MiB are kept.",
        format_bytes(byte_count as u64),
        format_rfc3339(time),
        MAX_KEPT_BYTES >> 20
    )
}

fn describe_retry(result: &RetryResult) -> String {
    if result.selected_count == 0 {
        return "No rejects are selected.".to_owned();
    }
    let stored_rows =
        result.stored_readings.iter().map(|(series, count)| vec![series.to_string(), count.to_string()]);
    format!(
        "{}\n{}\nRetried {} rejects: stored {} readings, and {} rejects stay.",
        format_table(&["SERIES", "STORED"], stored_rows, "Nothing was stored."),
        format_rejects(&result.remaining_rejects, "Nothing is still rejected."),
        result.selected_count,
        result.stored_readings.values().sum::<usize>(),
        result.remaining_rejects.len()
    )
}

fn encode_reject(reject: &KeptReject) -> Value {
    let causes = reject.causes.iter().map(|cause| json!({ "series": cause.series, "reason": cause.reason }));
    let mut value = json!({
        "time": reject.received_at,
        "topic": reject.topic,
        "source": reject.source,
        "login": reject.publisher.as_ref().map(|publisher| &publisher.login),
        "causes": Value::from_iter(causes),
    });
    let encode_hex =
        |bytes: &[u8]| Value::from(String::from_iter(bytes.iter().map(|byte| format!("{byte:02x}"))));
    let (key, content) = match &reject.content {
        RejectContent::Message(message) => match str::from_utf8(&message.payload) {
            Ok(text) => ("payload", text.into()),
            Err(_) => ("payload_hex", encode_hex(&message.payload)),
        },
        RejectContent::Column(column) => ("column", encode_column(column)),
        RejectContent::InvalidColumn(bytes) => ("payload_hex", encode_hex(bytes)),
    };
    value[key] = content;
    value
}

fn encode_column(kept: &KeptColumn) -> Value {
    let encode_point = |point: &Point| json!({ "time": point.time, "value": point.value() });
    let encode_event =
        |event: &Event| json!({ "start": event.start, "end": event.end, "state": event.state });
    let readings = match kept.kind {
        SeriesKind::Stream => {
            kept.to_column(None).map(|column| Value::from_iter(column.records.iter().map(encode_point)))
        }
        SeriesKind::Event => {
            kept.to_column(None).map(|column| Value::from_iter(column.records.iter().map(encode_event)))
        }
    };
    json!({ "series": kept.series, "kind": kept.kind, "unit": kept.unit, "labels": kept.labels, "readings": readings.ok() })
}
