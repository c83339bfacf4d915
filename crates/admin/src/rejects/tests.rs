//! Rejects columns as a writer does, and retries them, on an embedded store with a simulated clock.

use std::sync::Arc;

use tempfile::TempDir;
use tidemill_core::{
    Attribution, DAY, MINUTE, PackedColumns, Point, Publisher, SeriesNameRef, TimeRange, Timestamp,
    VALID_TIME_RANGE,
    reject::{KeptMessage, KeptReject, RejectContent},
};
use tidemill_query::{QueryEngine, QueryError, SampleCursor, SamplesRequest};
use tidemill_runtime::Clock;
use tidemill_storage::{MAX_KEPT_BYTES, SourceBatch, Storage};

use super::{RejectConverter, RetryRejects, RetryResult};
use crate::{
    actor::Actor,
    delete::DeleteTarget,
    executor::{Admin, Operation},
    ownership::{ChangeOwnership, OwnershipChange},
};

const FRIDGE: &str = "lab/fridge/t";

struct AllColumns;

impl RejectConverter for AllColumns {
    fn is_selected(&self, _reject: &KeptReject) -> bool {
        true
    }

    fn convert_reject(&mut self, reject: &KeptReject) -> Vec<KeptReject> {
        vec![reject.clone()]
    }
}

struct Fixture {
    clock: Clock,
    storage: Storage,
    admin: Admin,
    _directory: TempDir,
}

impl Fixture {
    fn new() -> Fixture {
        let directory = TempDir::new().unwrap();
        let clock = Clock::simulated(Timestamp::from_millis(100 * DAY));
        let storage = Storage::open_sqlite(directory.path(), clock.clone()).unwrap();
        Fixture { admin: Admin::new(storage.clone(), clock.clone()), clock, storage, _directory: directory }
    }

    /// Sends one sample of [`FRIDGE`] at `value` ms from `source`, whose name is its login if `has_login`. Returns
    /// the reason if it is rejected.
    async fn send_sample(&self, source: &str, has_login: bool, unit: &str, value: i64) -> Option<String> {
        self.clock.step(MINUTE);
        let (site, login) = source.split_once('/').unwrap();
        let publisher = Publisher { login: login.to_owned(), site: Some(site.to_owned()) };
        let mut columns = PackedColumns::with_batch_capacity(0);
        columns.set_attribution(has_login.then(|| Arc::new(Attribution::new(publisher))));
        let sample = Point::sample(Timestamp::from_millis(value), value as f64, 0).unwrap();
        columns.push(SeriesNameRef::new(FRIDGE).unwrap(), unit, None, &[sample]);
        let batch = SourceBatch { source, accepted_at: self.clock.now(), columns: &columns };
        let mut outcome = self.storage.appender().append(&[batch]).await.unwrap();
        // The second call stands for a retransmission.
        for _ in 0..2 {
            let rejects = vec![(value.to_string(), outcome.kept_rejects[0].clone())];
            self.storage.kept_rejects().add_rejects(rejects).await.unwrap();
        }
        outcome.rejected_columns[0].pop().map(|column| column.reason)
    }

    async fn execute<O: Operation>(&self, operation: O) -> O::Output {
        self.clock.step(MINUTE);
        let output = self.admin.execute(&Actor::CommandLine, operation).await.unwrap();
        self.clock.step(MINUTE);
        output
    }

    async fn retry_all(&self) -> RetryResult {
        self.execute(RetryRejects { converter: AllColumns }).await
    }

    async fn change_ownership(&self, target: &str, login: &str, change: OwnershipChange) {
        self.execute(ChangeOwnership { target: target.to_owned(), login: login.to_owned(), change }).await;
    }

    async fn delete_range(&self, range: TimeRange) {
        let target = DeleteTarget::Series(FRIDGE.parse().unwrap());
        self.execute(self.admin.plan_delete(target, range).await.unwrap()).await;
    }

    async fn read_values(&self) -> Vec<f64> {
        let request = SamplesRequest { series: FRIDGE.parse().unwrap(), bounds: VALID_TIME_RANGE.into() };
        let collect_values = async |mut cursor: SampleCursor| {
            let mut values = Vec::new();
            while let Some(samples) = cursor.next_samples().await? {
                values.extend(samples.into_iter().map(|(_, value)| value));
            }
            Ok::<_, QueryError>(values)
        };
        let engine = QueryEngine::new(self.storage.reader(), self.clock.clone());
        engine.query_samples(&request, collect_values).await.unwrap()
    }

    async fn list_rejects(&self) -> Vec<KeptReject> {
        let documents = self.storage.kept_rejects().list_documents().await.unwrap();
        documents.into_iter().flat_map(|document| document.rejects).collect()
    }
}

#[tokio::test]
async fn unit_conflict_stays_until_its_series_is_deleted_and_is_then_stored_once() {
    let fixture = Fixture::new();
    fixture.send_sample("lab/pi", false, "°C", 1).await;
    assert!(fixture.send_sample("lab/pi", false, "°F", 2).await.unwrap().contains("unit"));
    assert_eq!(fixture.retry_all().await.remaining_rejects.len(), 1);

    fixture.delete_range(VALID_TIME_RANGE).await;
    let result = fixture.retry_all().await;
    assert_eq!(
        (Vec::from_iter(result.stored_readings.into_values()), result.remaining_rejects),
        (vec![1], vec![])
    );
    assert_eq!(fixture.retry_all().await.selected_count, 0);
    assert_eq!(fixture.read_values().await, [2.0]);
}

#[tokio::test]
async fn retry_neither_bypasses_ownership_nor_fills_a_deleted_range() {
    let fixture = Fixture::new();
    assert_eq!(fixture.send_sample("lab/pi", true, "", 1).await, None);
    assert!(
        fixture
            .send_sample("lab/other", true, "", 2)
            .await
            .unwrap()
            .contains("fed by a login other than other")
    );
    assert!(fixture.send_sample("lab/other", true, "", 3).await.is_some());
    assert!(
        fixture.send_sample("yard/far", true, "", 4).await.unwrap().contains("restricted to the site yard")
    );
    assert_eq!(fixture.retry_all().await.remaining_rejects.len(), 3);
    assert_eq!(fixture.read_values().await, [1.0]);

    fixture.delete_range(TimeRange::from_millis(3, 4)).await;
    fixture.change_ownership("lab/fridge", "other", OwnershipChange::Share).await;
    assert_eq!(fixture.retry_all().await.remaining_rejects.len(), 2);
    assert_eq!(fixture.read_values().await, [1.0, 2.0]);
}

#[tokio::test]
async fn hand_over_and_unshare_end_the_access_of_a_login() {
    let fixture = Fixture::new();
    fixture.send_sample("lab/pi", true, "", 1).await;
    fixture.change_ownership("lab", "helper", OwnershipChange::Share).await;
    assert_eq!(fixture.send_sample("yard/helper", true, "", 2).await, None);
    fixture.change_ownership("lab", "helper", OwnershipChange::Unshare).await;
    fixture.change_ownership("lab", "new", OwnershipChange::HandOver { previous_owner: None }).await;
    for (source, has_login, value) in
        [("yard/helper", true, 3), ("lab/pi", true, 4), ("yard/new", true, 5), ("import/x", false, 6)]
    {
        fixture.send_sample(source, has_login, "", value).await;
    }
    assert_eq!(fixture.read_values().await, [1.0, 2.0, 5.0, 6.0]);
}

#[tokio::test]
async fn edges_that_fed_a_device_before_it_had_an_owner_keep_feeding_it() {
    let fixture = Fixture::new();
    for (source, has_login, value) in
        [("lab/a", false, 1), ("lab/b", false, 2), ("lab/a", true, 3), ("lab/b", true, 4), ("lab/c", true, 5)]
    {
        fixture.send_sample(source, has_login, "", value).await;
    }
    assert_eq!(fixture.read_values().await, [1.0, 2.0, 3.0, 4.0]);
}

#[tokio::test]
async fn flood_evicts_only_its_own_rejects_and_is_counted() {
    const FLOOD_COUNT: usize = 70;
    let fixture = Fixture::new();
    fixture.send_sample("lab/pi", false, "°C", 1).await;
    fixture.send_sample("lab/pi", false, "°F", 2).await;
    let quiet_reject = fixture.list_rejects().await.remove(0);

    let mut kept_rejects = fixture.storage.kept_rejects();
    for index in 0..FLOOD_COUNT {
        let content =
            RejectContent::Message(KeptMessage { payload: vec![b'x'; 1 << 20], ..KeptMessage::default() });
        let reject = KeptReject { topic: format!("flood/{index}"), content, ..quiet_reject.clone() };
        kept_rejects.add_rejects(vec![(format!("flood {index}"), vec![reject])]).await.unwrap();
    }
    let rejects = fixture.list_rejects().await;
    assert!(rejects.contains(&quiet_reject));
    assert!(rejects.len() as u64 <= MAX_KEPT_BYTES >> 20);
    let evicted_count = kept_rejects.get_evictions().await.unwrap().count;
    assert_eq!(evicted_count as usize + rejects.len(), FLOOD_COUNT + 1);
    let rejections = fixture.storage.diagnostics().list_rejections().await.unwrap();
    assert_eq!(rejections.iter().map(|rejection| rejection.count).sum::<i64>(), evicted_count);
}
