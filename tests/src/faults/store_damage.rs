//! Damages the store, repairs it, and verifies that it reports every reading that it lost.
//!
//! The lost readings are then sent again. The ledgers therefore stay exact, and a loss that was reported for one
//! fault cannot hide the loss of a later one.

use std::fs;

use bson::{Binary, Document, doc};
use rand::{RngExt, rngs::StdRng, seq::IndexedRandom};
use rusqlite::{Connection, OptionalExtension, params};

use super::{
    deployment::Deployment,
    file_damage::Damage,
    ledger::{Ledger, get_pause_marker_path},
    loss_checks::find_lost_readings,
    losses::ReportedLosses,
};
use crate::{Pipeline, RUNTIME, TIMEOUT, Topology, wait_until, wait_until_ok};

/// Each collection that holds readings as binary `data`, and the file of the embedded store that contains it.
const COLLECTIONS: [(&str, &str); 3] =
    [("blocks", "streams.sqlite"), ("stream_journal", "streams.sqlite"), ("event_journal", "events.sqlite")];
const STORE_FILES: [&str; 3] = ["catalogue.sqlite", "streams.sqlite", "events.sqlite"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StoreDamage {
    /// Damages one document of each of [`COLLECTIONS`] while all services run.
    Documents(Damage),
    /// Kills the services of the embedded store, and damages one of its files.
    File(Damage),
}

/// Returns the number of readings that were lost. No other fault may be active.
pub fn damage_and_repair(damage: StoreDamage, deployment: &mut Deployment, rng: &mut StdRng) -> usize {
    let check_lock = deployment.check_lock.clone();
    let _readers_paused = check_lock.write().unwrap();
    let earlier_losses = wait_until_ok(|| ReportedLosses::read(&deployment.pipeline.api));
    let read_new_losses =
        |pipeline: &Pipeline| wait_until_ok(|| ReportedLosses::read(&pipeline.api)).without(&earlier_losses);
    // The checks take time in proportion to the data, which would otherwise keep growing meanwhile.
    let pause_markers =
        Vec::from_iter(deployment.ledger_paths.iter().map(|path| get_pause_marker_path(path)));
    let pause_sources = || pause_markers.iter().for_each(|path| fs::write(path, "").unwrap());
    match damage {
        StoreDamage::Documents(damage) => {
            for (collection, file_name) in COLLECTIONS {
                damage_document(&deployment.pipeline, collection, file_name, damage, rng);
            }
            pause_sources();
            // Until the repair, a query may fail, but it must not return a wrong or incomplete result.
            find_lost_readings(deployment, true, || read_new_losses(&deployment.pipeline));
        }
        StoreDamage::File(damage) => {
            deployment.list_store_clients().for_each(|process| process.kill());
            pause_sources();
            let path = deployment.pipeline.path().join("store").join(STORE_FILES.choose(rng).unwrap());
            damage.apply_to_sqlite_file(&path, rng);
        }
    }
    // A repair of the embedded store may replace its files, so it needs the store to itself.
    if deployment.pipeline.database.topology == Topology::Embedded {
        deployment.list_store_clients().for_each(|process| process.kill());
    }
    let repair_output = deployment.pipeline.run_command(&["check", "--repair"]);
    if let Err(output) = deployment.pipeline.run_command(&["check"]) {
        panic!("damage remains after {damage:?} and its repair:\n{output}\nrepair: {repair_output:?}");
    }
    deployment.list_store_clients().for_each(|process| process.start());

    // A commit that was stored before the repair may be acknowledged after it.
    wait_until("the commits from before the repair are acknowledged", || {
        let is_drained =
            |ledger: Ledger| ledger.is_paused && ledger.acknowledged_count == ledger.accepted_count;
        deployment.ledger_paths.iter().all(|path| is_drained(Ledger::read(path)))
    });
    let lost_readings = find_lost_readings(deployment, false, || read_new_losses(&deployment.pipeline));
    let lost_count = lost_readings.reading_count();
    deployment.pipeline.ingest([lost_readings]);
    pause_markers.iter().for_each(|path| fs::remove_file(path).unwrap());
    lost_count
}

/// Damages the `data` of a random document of `collection`, if it has any, and leaves its other fields as they are.
fn damage_document(pipeline: &Pipeline, collection: &str, file_name: &str, damage: Damage, rng: &mut StdRng) {
    let random_index = rng.random::<u32>();
    if pipeline.database.topology == Topology::Embedded {
        let mut connection = Connection::open(pipeline.path().join("store").join(file_name)).unwrap();
        connection.busy_timeout(TIMEOUT).unwrap();
        connection.set_transaction_behavior(rusqlite::TransactionBehavior::Immediate);
        let transaction = connection.transaction().unwrap();
        let select = format!(
            "SELECT key, data FROM {collection} LIMIT 1 OFFSET ? % max(1, (SELECT count(*) FROM {collection}))"
        );
        let row =
            transaction.query_row(&select, [random_index], |row| Ok((row.get::<_, String>(0)?, row.get(1)?)));
        if let Some((key, mut bytes)) = row.optional().unwrap() {
            damage.apply(&mut bytes, 1, rng);
            transaction
                .execute(&format!("UPDATE {collection} SET data = ? WHERE key = ?"), params![bytes, key])
                .unwrap();
        }
        return transaction.commit().unwrap();
    }
    let Some(document) =
        pipeline.database.aggregate(collection, vec![doc! { "$sample": { "size": 1 } }]).pop()
    else {
        return;
    };
    let mut bytes = document.get_binary_generic("data").unwrap().clone();
    damage.apply(&mut bytes, 1, rng);
    let filter = doc! { "_id": document.get("_id"), "revision": document.get("revision") };
    let update = doc! { "$set": { "data": Binary { subtype: bson::spec::BinarySubtype::Generic, bytes } } };
    let documents = pipeline.database.open_mongodb().collection::<Document>(collection);
    RUNTIME.block_on(documents.update_one(filter, update).into_future()).unwrap();
}
