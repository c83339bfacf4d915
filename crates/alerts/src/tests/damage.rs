//! Rules while one of their series has a damaged block.

use tidemill_core::Point;
use tidemill_storage::test_util::corrupt_documents;

use super::fixture::{Fixture, THRESHOLD_RULE, to_timestamp};

#[tokio::test(start_paused = true)]
async fn damaged_series_is_reported_and_does_not_stop_the_others() {
    const DAMAGED: &str = "lab/cellar/temperature";
    let mut fixture = Fixture::new(THRESHOLD_RULE);
    fixture.append_records(DAMAGED, "°C", &[Point::sample(to_timestamp(0), 5.0, 0).unwrap()]).await;
    fixture.append_temperatures(&[(0, 9.5)]).await;
    let compactor = fixture.storage.block_compactor();
    let (partition, _) = compactor.list_partitions().await.unwrap().remove(0);
    compactor.compact_until_empty(&partition).await.unwrap();
    corrupt_documents(&fixture.storage, "blocks", DAMAGED).await.unwrap();
    assert_eq!(
        fixture.run_cycle_at(12).await,
        ["warm: lab/fridge/temperature has been above 8 for 10s, and reached 9.5 °C"]
    );
    let warnings = fixture.list_warnings();
    assert!(warnings.iter().any(|warning| warning.contains(DAMAGED)), "{warnings:?}");
}
