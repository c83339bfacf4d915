//! Acquires, renews and releases leases.

use std::{
    collections::HashMap,
    future::{pending, poll_fn},
    pin::pin,
    sync::{Arc, Mutex},
    task::Poll,
    time::Duration,
};

use tidemill_core::{DurationMs, SeriesKind, Timestamp};
use tidemill_runtime::lock_mutex;
use tokio::time::sleep;

use super::{
    document::{LeaseDocument, PartitionState},
    holder::{Holder, RemoteHolders},
};
use crate::{backend::Collection, database::Database, error::StorageError};

/// Held by the process that applies retention and purges tombstones.
pub const MAINTENANCE_LEASE: &str = "upkeep";

const RENEWALS_PER_DURATION: u32 = 4;
const EXPIRY_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Proof that the holder acquired a lease. If it is dropped, the lease stays held until it expires.
#[derive(Debug)]
pub struct Lease {
    key: String,
    holder: Mutex<Holder>,
}

impl Lease {
    fn get_holder(&self) -> Holder {
        *lock_mutex(&self.holder)
    }

    fn is_stored_as(&self, stored_holder: Option<Holder>) -> bool {
        stored_holder.is_some_and(|holder| holder.owner_id == self.get_holder().owner_id)
    }
}

/// Acquires and releases named leases. A contender must keep its handle, which times the leases of other hosts.
#[derive(Clone)]
pub struct Leases {
    database: Database,
    kind: SeriesKind,
    /// If `None`, each acquisition has an owner of its own.
    owner_id: Option<i64>,
    remote_holders: Arc<Mutex<RemoteHolders>>,
}

impl Leases {
    /// Leases are stored per kind of writer. Those that are not a partition's use the stream kind.
    pub(crate) fn new(database: &Database, kind: SeriesKind) -> Leases {
        Leases { database: database.clone(), kind, owner_id: None, remote_holders: Arc::default() }
    }

    /// Returns a handle whose acquisitions share one owner, so that a lease that it failed to release does
    /// not lock it out. It suits a task that does one job at a time.
    pub fn with_single_owner(self) -> Leases {
        Leases { owner_id: Some(rand::random()), ..self }
    }

    /// Acquires the lease `name` for `duration`. Returns `None` if another owner holds it.
    pub async fn try_acquire(&self, name: &str, duration: DurationMs) -> Result<Option<Lease>, StorageError> {
        self.try_acquire_if(name, duration, |_| true).await
    }

    /// As [`Leases::try_acquire`], but only if `precondition` holds for the stored state.
    pub(crate) async fn try_acquire_if(
        &self,
        name: &str,
        duration: DurationMs,
        precondition: impl Fn(&PartitionState) -> bool,
    ) -> Result<Option<Lease>, StorageError> {
        let key = self.format_key(name);
        let owner_id = self.owner_id.unwrap_or_else(rand::random);
        let is_available = |state: &PartitionState, holder: Option<Holder>| {
            let uptime = self.database.clock().read_uptime();
            holder.is_none_or(|holder| {
                holder.owner_id == owner_id
                    || lock_mutex(&self.remote_holders).is_expired(&key, holder, uptime)
            }) && precondition(state)
        };
        let holder = self.write_holder(&key, owner_id, duration, is_available).await?;
        Ok(holder.map(|holder| Lease { key, holder: holder.into() }))
    }

    /// Acquires the lease `name`, whichever process holds it.
    pub async fn force_acquire(&self, name: &str, duration: DurationMs) -> Result<Lease, StorageError> {
        let key = self.format_key(name);
        let holder = self.write_holder(&key, rand::random(), duration, |_, _| true).await?;
        Ok(Lease { key, holder: holder.expect("an unconditional update writes or fails").into() })
    }

    /// Runs `work` to completion, and renews `lease` meanwhile. For work that two processes may do at once.
    pub async fn renew_during<T>(&self, lease: &Lease, work: impl Future<Output = T>) -> T {
        let renew = async {
            self.renew_until_lost(lease).await;
            pending().await
        };
        tokio::select! {
            biased;
            output = work => output,
            never = renew => never,
        }
    }

    /// Runs `work`, and renews `lease` meanwhile. Drops `work` and returns `None` as soon as another process
    /// may hold the lease.
    pub async fn run_while_held<T>(&self, lease: &Lease, work: impl Future<Output = T>) -> Option<T> {
        let mut work = pin!(work);
        // The expiry is checked before each poll, so a process that resumes after a suspension does nothing more.
        let guarded_work = poll_fn(|context| {
            if self.is_expired(lease) { Poll::Ready(None) } else { work.as_mut().poll(context).map(Some) }
        });
        let wait_for_expiry = async {
            while !self.is_expired(lease) {
                sleep(EXPIRY_CHECK_INTERVAL).await;
            }
        };
        tokio::select! {
            biased;
            () = self.renew_until_lost(lease) => None,
            output = guarded_work => output,
            () = wait_for_expiry => None,
        }
    }

    fn is_expired(&self, lease: &Lease) -> bool {
        let remaining_time = lease.get_holder().get_remaining_time(self.database.clock().read_uptime());
        remaining_time.is_none_or(|remaining_time| remaining_time <= 0)
    }

    /// Returns once the stored lease has another owner. A failed renewal is retried at the next interval.
    async fn renew_until_lost(&self, lease: &Lease) {
        let Holder { owner_id, duration, .. } = lease.get_holder();
        loop {
            sleep(Duration::from_millis(duration.unsigned_abs()) / RENEWALS_PER_DURATION).await;
            match self
                .write_holder(&lease.key, owner_id, duration, |_, holder| lease.is_stored_as(holder))
                .await
            {
                Ok(Some(holder)) => *lock_mutex(&lease.holder) = holder,
                Ok(None) => return,
                Err(_) => {}
            }
        }
    }

    /// Releases `lease`. Returns false, without a write, if another owner has acquired it since.
    pub async fn release(&self, lease: Lease) -> Result<bool, StorageError> {
        self.release_key(&lease.key, Some(lease.get_holder().owner_id)).await
    }

    /// Releases the lease `name` if the [single owner](Leases::with_single_owner) of this handle holds it.
    pub async fn release_by_name(&self, name: &str) -> Result<bool, StorageError> {
        self.release_key(&self.format_key(name), self.owner_id).await
    }

    async fn release_key(&self, key: &str, owner_id: Option<i64>) -> Result<bool, StorageError> {
        let release = |state, holder: Option<Holder>| {
            (holder?.owner_id == owner_id?).then(|| {
                LeaseDocument::new(PartitionState { expires_at: self.database.now(), ..state }, None)
            })
        };
        Ok(self.update_document(key, release).await?.is_some())
    }

    /// Applies `record_progress` to the stored state, and releases `lease` unless another owner has acquired
    /// it since. The progress is valid in either case.
    pub(crate) async fn release_with_progress(
        &self,
        lease: Lease,
        record_progress: impl Fn(PartitionState) -> PartitionState,
    ) -> Result<(), StorageError> {
        let release = |state, holder| {
            let state = record_progress(state);
            Some(if lease.is_stored_as(holder) {
                LeaseDocument::new(PartitionState { expires_at: Timestamp::UNIX_EPOCH, ..state }, None)
            } else {
                LeaseDocument::new(state, holder)
            })
        };
        self.update_document(&lease.key, release).await.map(drop)
    }

    /// Tests that the store accepts writes, by rewriting a lease whose name no partition can have.
    pub(crate) async fn check_writable(&self) -> Result<(), StorageError> {
        let rewrite = |state, holder| Some(LeaseDocument::new(state, holder));
        self.update_document(&self.format_key("probe"), rewrite).await.map(drop)
    }

    /// Returns the state of every stored lease, by name.
    pub(crate) async fn list_states(&self) -> Result<HashMap<String, PartitionState>, StorageError> {
        let prefix = self.format_key("");
        let documents =
            self.database.find_by_prefix::<LeaseDocument>(Collection::Leases(self.kind), &prefix).await?;
        Ok(documents
            .into_iter()
            .map(|mut stored| (stored.key.split_off(prefix.len()), stored.body.to_state()))
            .collect())
    }

    fn format_key(&self, name: &str) -> String {
        format!("{}#{name}", self.kind)
    }

    /// Makes `owner_id` the holder for `duration` from now, if `precondition` holds for the stored lease.
    async fn write_holder(
        &self,
        key: &str,
        owner_id: i64,
        duration: DurationMs,
        precondition: impl Fn(&PartitionState, Option<Holder>) -> bool,
    ) -> Result<Option<Holder>, StorageError> {
        let acquire = |state, holder| {
            precondition(&state, holder).then(|| {
                let holder = Holder::new(owner_id, self.database.clock().read_uptime(), duration);
                LeaseDocument::new(
                    PartitionState { expires_at: self.database.now() + duration, ..state },
                    Some(holder),
                )
            })
        };
        Ok(self.update_document(key, acquire).await?.and_then(|document| document.holder))
    }

    /// Writes the document that `modify` returns, if any, and returns it.
    async fn update_document(
        &self,
        key: &str,
        modify: impl Fn(PartitionState, Option<Holder>) -> Option<LeaseDocument>,
    ) -> Result<Option<LeaseDocument>, StorageError> {
        let modify_document = |_: &str, document: Option<LeaseDocument>| match document {
            Some(document) => modify(document.to_state(), document.holder),
            None => modify(PartitionState::default(), None),
        };
        let mut written = self
            .database
            .update(Collection::Leases(self.kind), vec![key.to_owned()], modify_document)
            .await?;
        Ok(written.pop().map(|stored| stored.body))
    }
}
