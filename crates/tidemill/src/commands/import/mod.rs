//! `tidemill import`.

mod conflicts;
mod replace;

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, ensure};
use tidemill_bus::{BulkProducer, Priority, Readings};
use tidemill_core::{SeriesKind, Timestamp, format_rfc3339};
use tidemill_import_export::{Import, ImportBatch, ImportOptions, ImportSummary};
use tidemill_runtime::run_blocking;
use tidemill_service::{Supervisor, config::ConfigFile, flags::BrokerArgs};
use tidemill_wire::Source;
use tokio::sync::mpsc;

use crate::{
    args::ApiUrlArgs,
    progress::Progress,
    terminal::{format_table, print_line, sanitize_text},
};

const MAX_LISTED_SERIES: usize = 100;

#[derive(clap::Args)]
pub struct ImportArgs {
    /// The input file: CSV, TSV, JSON Lines, Parquet or InfluxDB line protocol
    #[arg(value_name = "FILE")]
    input_path: PathBuf,

    #[command(flatten)]
    options: ImportOptions,

    /// Print a summary of the file's readings without storing them
    #[arg(long)]
    dry_run: bool,

    /// Replace stored readings: first delete the file's time range from its series, through --api
    #[arg(long)]
    replace: bool,

    /// Store the file's readings even where other values are stored for the same times
    #[arg(long, conflicts_with = "replace")]
    keep_both: bool,

    #[command(flatten)]
    broker: BrokerArgs,

    #[command(flatten)]
    api: ApiUrlArgs,
}

impl ImportArgs {
    pub async fn run(self, config: &ConfigFile, supervisor: &Supervisor) -> anyhow::Result<()> {
        let ImportArgs { input_path, options, dry_run, replace, keep_both, broker, api } = self;
        let clock = supervisor.clock();
        let now = clock.now();
        let import = Arc::new(run_blocking(move || Import::analyze(&input_path, options, now)).await?);
        if dry_run {
            return print_line(&format_summary(&import.summary, "Would store", 0));
        }
        let client = api.build_client(&broker.ca, config)?;
        let broker_url = broker.resolve(config)?;
        let first_series = import.summary.series.keys().next();
        let site = first_series.and_then(|name| name.as_str().split('/').next()).unwrap_or("import");
        let source = Source::new(site, &broker_url.source_name().unwrap_or("import".to_owned()))?;
        let producer = BulkProducer::start(source, broker_url, &supervisor.telemetry("import")).await?;

        let mut deleted_at = Timestamp::UNIX_EPOCH;
        if replace {
            let import = import.clone();
            deleted_at = run_blocking(move || replace::delete_imported_ranges(&client, &import.summary))
                .await
                .context("cannot replace the stored readings")?;
            // The new batches must be accepted after the deletion, or its tombstones would apply to them.
            tokio::time::sleep(Duration::from_millis(10)).await;
        } else if !keep_both {
            let is_api_configured = api.resolve_url(config)?.is_some();
            let import = import.clone();
            run_blocking(move || {
                // A machine that only sends to a remote broker has no API to compare with.
                if !is_api_configured && client.get_text("/healthz", &[]).is_err() {
                    eprintln!("The file is not compared with stored readings, since --api is not set.");
                    return Ok(());
                }
                conflicts::check_for_conflicts(&client, &import)
            })
            .await?;
        }

        let line_count = import.summary.line_count;
        let (sender, mut receiver) = mpsc::channel::<ImportBatch>(1);
        let read_task =
            tokio::spawn(run_blocking(move || import.run(|batch| Ok(sender.blocking_send(batch)?))));
        let mut progress = Progress::new_bar(line_count);
        while let Some(ImportBatch { streams, events, last_line }) = receiver.recv().await {
            let readings = Readings { streams, events, ..Readings::default() };
            producer.send(readings, clock.now().max(deleted_at + 1), Priority::Backlog).await?;
            let percent = 100 * last_line / line_count.max(1);
            progress.update(last_line, format!("{percent}%: line {last_line} of {line_count}"));
        }
        let summary = read_task.await??;
        let rejections = producer.finish().await?;
        drop(progress);

        print_line(&format_summary(&summary, "Stored", rejections.values().sum()))?;
        for ((series, reason), count) in rejections.iter().take(MAX_LISTED_SERIES) {
            print_line(&sanitize_text(&format!("Rejected {count} readings of {series}: {reason}")))?;
        }
        ensure!(
            rejections.is_empty(),
            "the store rejected some readings; use --unit, --rename or --events to match the stored series"
        );
        Ok(())
    }
}

/// `verb` starts the line with the totals, such as "Stored".
fn format_summary(summary: &ImportSummary, verb: &str, rejected_count: u64) -> String {
    let rows = summary.series.iter().take(MAX_LISTED_SERIES).map(|(name, series)| {
        let record_kind = if series.kind == SeriesKind::Event { "events" } else { "samples" };
        vec![
            name.to_string(),
            series.unit.clone(),
            format!("{} {record_kind}", series.record_count),
            format_rfc3339(series.range.from),
            format_rfc3339(series.range.to - 1),
        ]
    });
    let table = format_table(&["SERIES", "UNIT", "READINGS", "FIRST", "LAST"], rows, "");
    let total_count: u64 = summary.series.values().map(|series| series.record_count).sum();
    let stored_count = total_count.saturating_sub(rejected_count);
    let mut lines = vec![
        table.trim_end().to_owned(),
        format!("{verb} {stored_count} readings of {} series.", summary.series.len()),
    ];
    if !summary.text_columns.is_empty() {
        lines.push(sanitize_text(&format!("Left out as text: {}", summary.text_columns.join(", "))));
    }
    if let count @ 1.. = summary.rounded_value_count {
        lines.push(format!("{count} integers are beyond 2^53, and are rounded to the nearest double."));
    }
    if let count @ 1.. = summary.out_of_order_line_count() {
        let line_numbers: Vec<_> =
            summary.out_of_order_line_examples().iter().map(ToString::to_string).collect();
        lines.push(format!(
            "The clock steps back {count} times, first at line {}. All of those readings are kept.",
            line_numbers.join(", ")
        ));
    }
    if let count @ 1.. = summary.skipped_line_count() {
        lines.push(format!("{count} lines are not stored, or only in part:"));
        for (line_number, reason) in summary.skipped_line_examples() {
            lines.push(sanitize_text(&format!("  line {line_number}: {reason}")));
        }
    }
    lines.join("\n")
}
