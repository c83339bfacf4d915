//! Finds the readings of a file that contradict stored ones.
//!
//! Storing merges by set union, so a corrected value would be stored beside the wrong one.

use std::collections::HashSet;

use anyhow::{Context, bail};
use serde::{Deserialize, de::DeserializeOwned};
use tidemill_core::{Column, Event, EventState, Point, Record, SeriesName, Timestamp, format_rfc3339};
use tidemill_import_export::Import;

use crate::{api_client::ApiClient, terminal::format_table};

const MAX_LISTED_CONFLICTS: usize = 20;

#[derive(Deserialize)]
struct StoredPoint {
    time: Timestamp,
    /// `None` for a gap marker.
    value: Option<f64>,
}

#[derive(Deserialize)]
struct StoredEvent {
    start: Timestamp,
    end: Timestamp,
    state: EventState,
}

#[derive(Default)]
struct Conflicts {
    count: u64,
    /// The series, the time, the stored reading and the file's reading of the first conflicts.
    rows: Vec<Vec<String>>,
}

impl Conflicts {
    fn add(&mut self, series: &SeriesName, time: Timestamp, stored: String, imported: String) {
        self.count += 1;
        if self.rows.len() < MAX_LISTED_CONFLICTS {
            self.rows.push(vec![series.to_string(), format_rfc3339(time), stored, imported]);
        }
    }
}

/// Fails with a list of the conflicts if the store has another value at the time of one of the file's samples,
/// or another end for one of its events.
pub fn check_for_conflicts(client: &ApiClient, import: &Import) -> anyhow::Result<()> {
    let stored_series = client
        .list_series(&[])
        .context("cannot compare the file with the stored readings; --keep-both skips that")?;
    // A series of another kind or unit is rejected as a whole, so its values are not compared.
    let existing_names: HashSet<String> = stored_series
        .into_iter()
        .filter(|stored| {
            let imported =
                stored.name.parse().ok().and_then(|name: SeriesName| import.summary.series.get(&name));
            imported.is_some_and(|imported| (imported.kind, &imported.unit) == (stored.kind, &stored.unit))
        })
        .map(|stored| stored.name)
        .collect();
    if existing_names.is_empty() {
        return Ok(());
    }
    let mut conflicts = Conflicts::default();
    import.run(|batch| {
        for column in
            batch.streams.into_iter().filter(|column| existing_names.contains(column.series.as_str()))
        {
            compare_samples(client, column, &mut conflicts)?;
        }
        for column in
            batch.events.into_iter().filter(|column| existing_names.contains(column.series.as_str()))
        {
            compare_events(client, column, &mut conflicts)?;
        }
        Ok(())
    })?;
    if conflicts.count > 0 {
        bail!(
            "nothing was stored, because {} of the file's readings differ from stored ones:\n{}\n\
             Add --replace to replace the stored readings in the file's time range, or --keep-both to add to them",
            conflicts.count,
            format_table(&["SERIES", "TIME", "STORED", "FILE"], conflicts.rows, "").trim_end()
        );
    }
    Ok(())
}

/// Streams the stored records of `route` from the first to the last of the normalized `column`.
fn read_stored_records<Stored: DeserializeOwned, R: Record>(
    client: &ApiClient,
    route: &str,
    column: &Column<R>,
) -> anyhow::Result<impl Iterator<Item = csv::Result<Stored>> + use<Stored, R>> {
    let mut records = None;
    if let (Some(first), Some(last)) = (column.records.first(), column.records.last()) {
        let [from, to] = [first.time(), last.time() + 1].map(|time| time.to_string());
        let parameters =
            [("series", column.series.as_str()), ("from", &from), ("to", &to), ("format", "csv")];
        records = Some(csv::Reader::from_reader(client.get_stream(route, &parameters)?).into_deserialize());
    }
    Ok(records.into_iter().flatten())
}

fn compare_samples(
    client: &ApiClient,
    mut column: Column<Point>,
    conflicts: &mut Conflicts,
) -> anyhow::Result<()> {
    Point::normalize(&mut column.records);
    let mut stored_points =
        read_stored_records::<StoredPoint, _>(client, "/api/v1/points", &column)?.peekable();
    let mut stored_values = Vec::new();
    for points in column.records.chunk_by(|left, right| left.time == right.time) {
        let time = points[0].time;
        stored_values.clear();
        while let Some(stored) =
            stored_points.next_if(|stored| !stored.as_ref().is_ok_and(|stored| stored.time > time))
        {
            let stored = stored?;
            stored_values.extend(stored.value.filter(|_| stored.time == time));
        }
        // A file may have several values at one time, of which an interrupted import has stored only some.
        let imported_values = || points.iter().filter_map(Point::value);
        if let Some(imported) = imported_values().find(|value| !stored_values.contains(value))
            && let Some(stored) =
                stored_values.iter().find(|stored| imported_values().all(|value| value != **stored))
        {
            conflicts.add(&column.series, time, stored.to_string(), imported.to_string());
        }
    }
    Ok(())
}

/// Only closed events are compared, since a longer file may complete an event that a shorter one left lost.
fn compare_events(
    client: &ApiClient,
    mut column: Column<Event>,
    conflicts: &mut Conflicts,
) -> anyhow::Result<()> {
    column.records.retain(|event| event.state == EventState::Closed);
    Event::normalize(&mut column.records);
    for stored in read_stored_records::<StoredEvent, _>(client, "/api/v1/events", &column)? {
        let stored = stored?;
        if stored.state == EventState::Closed
            && let Ok(index) = column.records.binary_search_by_key(&stored.start, |event| event.start)
            && column.records[index].end != stored.end
        {
            let [stored_end, imported_end] =
                [stored.end, column.records[index].end].map(|end| format!("ends {}", format_rfc3339(end)));
            conflicts.add(&column.series, stored.start, stored_end, imported_end);
        }
    }
    Ok(())
}
