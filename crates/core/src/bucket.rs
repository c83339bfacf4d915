//! Buckets: fixed-capacity groups of the events of one series, numbered in order of creation.
//!
//! An event never moves to another bucket, so buckets can overlap in time.

use crate::{event::Event, timestamp::Timestamp};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Bucket {
    pub sequence: i64,
    /// Stored with the bucket, so that writers with different settings agree on when it is full.
    pub capacity: usize,
    /// Sorted by start time. Empty only after a deletion.
    pub events: Vec<Event>,
}

impl Bucket {
    /// Returns the earliest start of an event, or the Unix epoch if the bucket is empty.
    pub fn start(&self) -> Timestamp {
        self.events.first().map_or(Timestamp::UNIX_EPOCH, |event| event.start)
    }

    /// Returns the latest end of an event, or the Unix epoch if the bucket is empty.
    pub fn end(&self) -> Timestamp {
        self.events.iter().map(|event| event.end).max().unwrap_or(Timestamp::UNIX_EPOCH)
    }
}

/// Merges the normalized `incoming` events into `buckets`, and returns the buckets to write, oldest first.
/// New buckets get `capacity`.
///
/// `buckets` must be sorted by sequence, and must include the newest bucket and every bucket that covers the
/// start of an incoming event. A bucket that already contains an incoming event is returned even if it is
/// unchanged, because the version that was read may not be durable yet. The caller must not write a new
/// bucket until it has written the previous one.
pub fn merge_events(buckets: Vec<Bucket>, incoming: &[Event], capacity: usize) -> Vec<Bucket> {
    let mut is_stored = vec![false; incoming.len()];
    let mut buckets: Vec<(Bucket, bool)> = buckets.into_iter().map(|bucket| (bucket, false)).collect();
    for (bucket, is_dirty) in &mut buckets {
        for event in &mut bucket.events {
            if let Ok(index) = incoming.binary_search_by_key(&event.start, |update| update.start) {
                event.merge(incoming[index]);
                is_stored[index] = true;
                *is_dirty = true;
            }
        }
    }
    for (event, _) in incoming.iter().zip(is_stored).filter(|(_, is_stored)| !is_stored) {
        let mut sequence = 0;
        if let Some((newest, is_dirty)) = buckets.last_mut() {
            *is_dirty = true;
            if newest.events.len() < newest.capacity {
                let index = newest.events.partition_point(|other| other.start < event.start);
                newest.events.insert(index, *event);
                continue;
            }
            sequence = newest.sequence + 1;
        }
        buckets.push((Bucket { sequence, capacity, events: vec![*event] }, true));
    }
    buckets.into_iter().filter_map(|(bucket, is_dirty)| is_dirty.then_some(bucket)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{event::EventState, timestamp::DurationMs};

    const CAPACITY: usize = 2;

    fn make_events(starts: &[i64], duration: DurationMs) -> Vec<Event> {
        starts
            .iter()
            .copied()
            .map(Timestamp::from_millis)
            .map(|start| Event {
                start,
                end: start + duration,
                state: EventState::Closed,
                hold_timeout: 0,
                revision: 0,
            })
            .collect()
    }

    fn make_bucket(sequence: i64, starts: &[i64]) -> Bucket {
        Bucket { sequence, capacity: CAPACITY, events: make_events(starts, 1) }
    }

    #[test]
    fn new_events_fill_the_newest_bucket_before_another_is_created() {
        let stored = vec![make_bucket(0, &[10, 20]), make_bucket(1, &[30])];
        let written = merge_events(stored, &make_events(&[15, 40, 50, 60], 1), CAPACITY);
        assert_eq!(written, [make_bucket(1, &[15, 30]), make_bucket(2, &[40, 50]), make_bucket(3, &[60])]);
    }

    #[test]
    fn stored_event_is_updated_in_its_bucket() {
        let stored = vec![make_bucket(0, &[10, 20]), make_bucket(1, &[30])];
        let written = merge_events(stored, &make_events(&[20], 7), CAPACITY);
        assert_eq!(
            (written.len(), written[0].sequence, written[0].end()),
            (1, 0, Timestamp::from_millis(27))
        );
    }

    #[test]
    fn full_bucket_is_rewritten_before_the_next_is_created() {
        let written = merge_events(vec![make_bucket(4, &[10, 20])], &make_events(&[30], 1), CAPACITY);
        assert_eq!(written, [make_bucket(4, &[10, 20]), make_bucket(5, &[30])]);
    }
}
