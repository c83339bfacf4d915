//! The ledger of the real edge: an SQLite trigger copies each batch in the transaction that inserts it into
//! the outbox.

use std::{collections::BTreeMap, path::Path};

use rusqlite::Connection;
use tidemill_bus::Outbox;
use tidemill_core::{Event, Point, SeriesName, Timestamp};
use tidemill_wire::{Batch, WireRecord};

use super::losses::ReportedLosses;
use crate::{ApiClient, wait_until_ok};

pub fn create_outbox_with_ledger(outbox_path: &Path) {
    drop(Outbox::open(outbox_path).unwrap());
    let ledger_schema = "CREATE TABLE ledger (kind, payload);
        CREATE TRIGGER copy AFTER INSERT ON batches BEGIN INSERT INTO ledger VALUES (new.kind, new.payload); END";
    Connection::open(outbox_path).unwrap().execute_batch(ledger_schema).unwrap();
}

fn read_accepted_records<R: WireRecord>(outbox_path: &Path) -> BTreeMap<SeriesName, Vec<R>> {
    let connection = Connection::open(outbox_path).unwrap();
    let mut statement = connection.prepare("SELECT payload FROM ledger WHERE kind = ?").unwrap();
    let mut records_by_series: BTreeMap<_, Vec<R>> = BTreeMap::new();
    for payload in statement.query_map([R::KIND.as_str()], |row| row.get::<_, Vec<u8>>(0)).unwrap() {
        for column in Batch::<R>::decode(&payload.unwrap()).unwrap().columns.to_columns() {
            records_by_series.entry(column.series).or_default().extend(column.records);
        }
    }
    records_by_series.values_mut().for_each(R::normalize);
    records_by_series
}

/// Asserts that the API returns exactly the readings in the edge's ledger, and returns their number. The ranges
/// that the store reports as lost are not compared, since the edge cannot send them again.
pub fn verify_edge_readings(api: &ApiClient, outbox_path: &Path) -> usize {
    let losses = wait_until_ok(|| ReportedLosses::read(api));
    let mut reading_count = 0;
    for (series, points) in read_accepted_records::<Point>(outbox_path) {
        let expected = points.iter().filter_map(|point| Some((point.time, point.value()?)));
        let actual = wait_for_readings(|| api.get_samples(series.as_str()));
        reading_count += actual.time.len();
        assert_equal_outside_losses(&series, actual.time.into_iter().zip(actual.value), expected, &losses);
    }
    for (series, events) in read_accepted_records::<Event>(outbox_path) {
        let expected = events.iter().map(|event| (event.start, event.end));
        let actual = wait_for_readings(|| api.get_events(series.as_str()));
        reading_count += actual.start.len();
        assert_equal_outside_losses(&series, actual.start.into_iter().zip(actual.end), expected, &losses);
    }
    reading_count
}

/// A repair cannot restore the catalog entry of a series without readings, so an unknown series counts as empty.
fn wait_for_readings<T: Default>(request: impl Fn() -> Result<T, String>) -> T {
    wait_until_ok(|| {
        request().or_else(|error| if error.starts_with("404") { Ok(T::default()) } else { Err(error) })
    })
}

fn assert_equal_outside_losses<T: PartialEq>(
    series: &SeriesName,
    actual: impl Iterator<Item = (Timestamp, T)>,
    expected: impl Iterator<Item = (Timestamp, T)>,
    losses: &ReportedLosses,
) {
    let is_lost = losses.build_filter(series.as_str());
    let is_kept = |(time, _): &(Timestamp, T)| !is_lost(*time);
    assert!(actual.filter(is_kept).eq(expected.filter(is_kept)), "{series} differs from the edge's ledger");
}
