//! Reads and advances the stored timeline.

use std::sync::{Arc, Mutex};

use tidemill_core::{DurationMs, SECOND, Timestamp};
use tidemill_runtime::{Uptime, lock_mutex};

use super::{
    evidence::{find_last_activity, ignore_undecodable},
    timeline::{ClockReading, Timeline},
};
use crate::{
    backend::{Collection, DocumentQuery, Projection},
    database::Database,
    error::StorageError,
};

const TIMELINE_KEY: &str = "clock";
const MAX_READ_INTERVAL: DurationMs = 2 * SECOND;

/// The timeline that a handle last read or wrote, from which it counts on.
#[derive(Clone, Copy)]
struct Observation {
    timeline: Timeline,
    /// The timeline's elapsed time at `uptime`.
    elapsed: DurationMs,
    uptime: Uptime,
    /// False if an unknown time had passed since the timeline was written, which makes `elapsed` a lower bound.
    is_current: bool,
}

impl Observation {
    fn extrapolate_elapsed(&self, uptime: Uptime) -> DurationMs {
        self.elapsed + uptime.duration_since(self.uptime).unwrap_or(0)
    }
}

/// Checks this process's wall clock against the time that the store's writers have counted. A component
/// should keep its handle, which counts on between reads.
#[derive(Clone)]
pub struct StoreClock {
    pub(super) database: Database,
    observation: Arc<Mutex<Option<Observation>>>,
}

impl StoreClock {
    pub(crate) fn new(database: &Database) -> StoreClock {
        StoreClock { database: database.clone(), observation: Arc::default() }
    }

    /// Returns the current time according to the latest read or write of this handle, if there was one.
    pub fn get_cached_reading(&self) -> Option<ClockReading> {
        (*lock_mutex(&self.observation)).map(|observation| self.build_reading(observation))
    }

    /// Reads the timeline, and writes nothing.
    pub async fn read(&self) -> Result<ClockReading, StorageError> {
        let timeline = match ignore_undecodable(self.find_timeline().await)? {
            Some(timeline) => timeline,
            None => self.create_timeline().await?,
        };
        let uptime = self.database.clock().read_uptime();
        let previous = lock_mutex(&self.observation).filter(|previous| previous.timeline.id == timeline.id);
        let observation = match (timeline.extrapolate_elapsed(uptime), previous) {
            (Some(elapsed), _) => Observation { timeline, elapsed, uptime, is_current: true },
            (None, Some(previous)) if previous.timeline.elapsed == timeline.elapsed => {
                Observation { timeline, ..previous }
            }
            (None, _) => {
                let is_current = previous.is_some_and(|previous| is_recent(previous.uptime, uptime));
                Observation { timeline, elapsed: timeline.elapsed, uptime, is_current }
            }
        };
        // Moving the origin of the count records when the timeline was last read.
        Ok(self.record_observation(Observation {
            elapsed: observation.extrapolate_elapsed(uptime),
            uptime,
            ..observation
        }))
    }

    /// Adds the time that has passed to the stored timeline, which it creates if necessary. Each writer calls
    /// this periodically. `is_synchronized` states that a time server has set the wall clock.
    pub async fn advance(&self, is_synchronized: bool) -> Result<ClockReading, StorageError> {
        self.update_timeline(is_synchronized, |_, _| {}).await
    }

    /// Declares this process's wall clock to be right, so that retention catches up with it.
    pub async fn confirm(&self) -> Result<ClockReading, StorageError> {
        self.update_timeline(true, Timeline::confirm).await
    }

    async fn update_timeline(
        &self,
        accepts_step: bool,
        finish: impl Fn(&mut Timeline, Timestamp),
    ) -> Result<ClockReading, StorageError> {
        let stored_timeline = match self.find_timeline().await {
            Err(StorageError::Corrupt { .. }) => {
                self.database.delete(Collection::Metadata, vec![TIMELINE_KEY.to_owned()]).await?;
                None
            }
            result => result?,
        };
        let initial_timeline = match stored_timeline {
            Some(timeline) => timeline,
            None => self.create_timeline().await?,
        };
        let previous = *lock_mutex(&self.observation);
        let mut observation = None;
        let advance = |_: &str, stored: Option<Timeline>| {
            let mut timeline = stored.unwrap_or(initial_timeline);
            let (wall_time, uptime) = (self.database.now(), self.database.clock().read_uptime());
            let own_count = previous
                .filter(|previous| previous.timeline.id == timeline.id && previous.is_current)
                .map(|previous| previous.extrapolate_elapsed(uptime));
            // Without a count, the host has rebooted. Its downtime cannot be told from a step.
            let count = timeline.extrapolate_elapsed(uptime).max(own_count);
            let elapsed = count.unwrap_or(0).max(timeline.elapsed);
            timeline.advance(wall_time, uptime, elapsed, accepts_step || count.is_none());
            finish(&mut timeline, wall_time);
            observation = Some(Observation { timeline, elapsed, uptime, is_current: true });
            Some(timeline)
        };
        self.database.update(Collection::Metadata, vec![TIMELINE_KEY.to_owned()], advance).await?;
        Ok(self.record_observation(observation.expect("a successful update has called its closure")))
    }

    async fn find_timeline(&self) -> Result<Option<Timeline>, StorageError> {
        let query = DocumentQuery::for_key(TIMELINE_KEY);
        Ok(self
            .database
            .find(Collection::Metadata, query, Projection::Full)
            .await?
            .pop()
            .map(|stored| stored.body))
    }

    async fn create_timeline(&self) -> Result<Timeline, StorageError> {
        let last_activity = find_last_activity(&self.database).await?;
        Ok(Timeline::new(self.database.now(), self.database.clock().read_uptime(), last_activity))
    }

    fn record_observation(&self, observation: Observation) -> ClockReading {
        *lock_mutex(&self.observation) = Some(observation);
        self.build_reading(observation)
    }

    fn build_reading(&self, observation: Observation) -> ClockReading {
        let wall_time = self.database.now();
        let elapsed = observation.extrapolate_elapsed(self.database.clock().read_uptime());
        let reading = observation.timeline.to_reading(wall_time, elapsed);
        if observation.is_current { reading } else { ClockReading { steady_time: wall_time, ..reading } }
    }
}

/// Whether a write between two reads is dated precisely enough by the second read.
fn is_recent(previous_read: Uptime, uptime: Uptime) -> bool {
    uptime.duration_since(previous_read).is_some_and(|age| age <= MAX_READ_INTERVAL)
}
