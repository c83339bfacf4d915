//! Starts each storage topology on real servers.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use bson::{Document, doc};
use mongodb::Client;
use serde::Deserialize;
use tidemill_runtime::Clock;
use tidemill_storage::{DEFAULT_BUCKET_SIZE, Storage, StorageError};

use crate::{
    ChildProcess, RUNTIME, TIMEOUT, allocate_port, format_loopback_address, wait_until, wait_until_ok,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Topology {
    Embedded,
    /// A new database on the `mongod` that `tests/run` starts for all tests. A test cannot stop that server.
    #[value(skip)]
    SharedMongod,
    /// A `mongod` that belongs to one test.
    Standalone,
    /// A replica set with three members.
    ReplicaSet,
    /// Two shards behind `mongos`.
    Sharded,
}

pub struct Database {
    pub topology: Topology,
    /// Each server and its port. In a sharded cluster the shards are first and `mongos` is last.
    pub servers: Vec<(ChildProcess, u16)>,
    /// `None` for the embedded store.
    pub uri: Option<String>,
    directory: PathBuf,
}

/// The sizes in bytes that MongoDB's `collStats` command reports.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct CollectionStats {
    /// The uncompressed size of the documents.
    pub size: i64,
    /// The size of the collection's files, including its indexes.
    pub total_size: i64,
    /// The part of `total_size` that is allocated but reusable. Absent if the collection does not exist.
    #[serde(default)]
    pub free_storage_size: i64,
}

impl CollectionStats {
    pub fn read(mongodb: &mongodb::Database, collection: &str) -> CollectionStats {
        let response = RUNTIME.block_on(mongodb.run_command(doc! { "collStats": collection }).into_future());
        bson::deserialize_from_document(response.unwrap()).unwrap()
    }
}

/// Connects to the server at `port` only, without discovering the other members of its replica set.
pub(crate) fn connect_directly(port: u16) -> Client {
    let uri = format!(
        "mongodb://{}/?directConnection=true&serverSelectionTimeoutMS=300",
        format_loopback_address(port)
    );
    RUNTIME.block_on(Client::with_uri_str(uri)).unwrap()
}

fn run_admin_command(port: u16, command: Document) -> Result<Document, String> {
    let client = connect_directly(port);
    let response = RUNTIME.block_on(async {
        tokio::time::timeout(TIMEOUT, client.database("admin").run_command(command).into_future()).await
    });
    response.map_err(|error| error.to_string())?.map_err(|error| error.to_string())
}

fn is_primary(port: u16) -> bool {
    run_admin_command(port, doc! { "hello": 1 })
        .is_ok_and(|hello| hello.get_bool("isWritablePrimary").unwrap_or(false))
}

impl Database {
    /// Puts the data in `directory/store` and the server logs in `directory`.
    pub fn start(topology: Topology, directory: &Path) -> Database {
        let mut database =
            Database { topology, servers: Vec::new(), uri: None, directory: directory.to_owned() };
        let (hosts, options) = match topology {
            Topology::Embedded => return database,
            Topology::SharedMongod => {
                let port = env::var("TIDEMILL_TEST_MONGOD_PORT").expect("tests/run starts the shared mongod");
                let port = port.parse().unwrap();
                wait_until("the shared mongod accepts writes", || is_primary(port));
                let address = format_loopback_address(port);
                database.uri = Some(format!("mongodb://{address}/test-{:x}", rand::random::<u64>()));
                return database;
            }
            Topology::Standalone => (format_loopback_address(database.start_mongod(&[])), ""),
            Topology::ReplicaSet => (database.start_replica_set("set", 3, &[]), "?replicaSet=set"),
            Topology::Sharded => (database.start_sharded_cluster(), ""),
        };
        database.uri = Some(format!("mongodb://{hosts}/tidemill{options}"));
        wait_until_ok(|| database.find_primary().ok_or("MongoDB has no primary".to_owned()));
        database
    }

    fn start_server(&mut self, executable: &str, port: u16, arguments: &[&str]) -> u16 {
        let common_flags =
            ["--bind_ip", "127.0.0.1", "--port", &port.to_string(), "--nounixsocket", "--quiet"];
        let diagnostics_flags = ["--setParameter", "diagnosticDataCollectionEnabled=false"];
        let server = ChildProcess::spawn(
            &self.directory,
            executable,
            &[&common_flags, &diagnostics_flags[..], arguments].concat(),
        );
        self.servers.push((server, port));
        port
    }

    fn start_mongod(&mut self, arguments: &[&str]) -> u16 {
        let port = allocate_port();
        let data_directory = self.directory.join(format!("store/{port}"));
        fs::create_dir_all(&data_directory).unwrap();
        self.start_server(
            "mongod",
            port,
            &[&["--dbpath", data_directory.to_str().unwrap(), "--wiredTigerCacheSizeGB", "0.5"], arguments]
                .concat(),
        )
    }

    /// Returns the members' addresses, separated by commas.
    fn start_replica_set(&mut self, name: &str, member_count: usize, role_flags: &[&str]) -> String {
        let ports: Vec<u16> = (0..member_count)
            .map(|_| self.start_mongod(&[&["--replSet", name, "--oplogSize", "256"], role_flags].concat()))
            .collect();
        let members: Vec<_> = (0..)
            .zip(&ports)
            .map(|(id, port)| doc! { "_id": id, "host": format_loopback_address(*port) })
            .collect();
        // An election timeout of 1 s, not the default 10 s, fits many elections into one fault run.
        let settings = doc! { "electionTimeoutMillis": 1000, "heartbeatIntervalMillis": 250 };
        let config = doc! { "_id": name, "members": members, "settings": settings, "configsvr": role_flags == ["--configsvr"] };
        wait_until_ok(|| run_admin_command(ports[0], doc! { "replSetInitiate": &config }));
        ports.into_iter().map(format_loopback_address).collect::<Vec<_>>().join(",")
    }

    fn start_sharded_cluster(&mut self) -> String {
        let shards =
            ["one", "two"].map(|name| format!("{name}/{}", self.start_replica_set(name, 1, &["--shardsvr"])));
        let config_servers = format!("config/{}", self.start_replica_set("config", 1, &["--configsvr"]));
        let router_port = self.start_server("mongos", allocate_port(), &["--configdb", &config_servers]);
        for shard in shards {
            wait_until_ok(|| run_admin_command(router_port, doc! { "addShard": &shard }));
        }
        format_loopback_address(router_port)
    }

    /// Returns the index in `servers` of a server that accepts writes.
    pub fn find_primary(&self) -> Option<usize> {
        self.servers.iter().rposition(|(_, port)| is_primary(*port))
    }

    pub fn open_storage(&self) -> Storage {
        self.open_storage_with_clock(Clock::system())
    }

    pub fn open_storage_with_clock(&self, clock: Clock) -> Storage {
        match &self.uri {
            Some(uri) => Storage::open_mongodb(uri, clock).unwrap(),
            None => Storage::open_sqlite(&self.directory.join("store"), clock).unwrap(),
        }
    }

    pub fn open_mongodb(&self) -> mongodb::Database {
        RUNTIME
            .block_on(Client::with_uri_str(self.uri.as_ref().expect("the topology uses MongoDB")))
            .unwrap()
            .default_database()
            .expect("the URI names a database")
    }

    pub fn aggregate(&self, collection: &str, stages: Vec<Document>) -> Vec<Document> {
        let mongodb = self.open_mongodb();
        RUNTIME.block_on(async {
            let mut cursor = mongodb.collection::<Document>(collection).aggregate(stages).await.unwrap();
            let mut documents = Vec::new();
            while cursor.advance().await.unwrap() {
                documents.push(cursor.deserialize_current().unwrap());
            }
            documents
        })
    }

    /// Returns the documents that match `filter`, sorted by `_id` and without `revision`.
    pub fn find_documents(&self, collection: &str, filter: Document) -> Vec<Document> {
        self.aggregate(
            collection,
            vec![doc! { "$match": filter }, doc! { "$sort": { "_id": 1 } }, doc! { "$unset": "revision" }],
        )
    }

    /// Waits until the journal of every partition is empty.
    pub fn wait_until_compacted(&self) {
        let storage = self.open_storage();
        let is_compacted = async || {
            for compactor in [storage.block_compactor(), storage.bucket_compactor(DEFAULT_BUCKET_SIZE)] {
                for (partition, _) in compactor.list_partitions().await? {
                    if compactor.has_journal_entries(&partition).await? {
                        return Ok(false);
                    }
                }
            }
            Ok::<_, StorageError>(true)
        };
        wait_until("the journal is compacted", || RUNTIME.block_on(is_compacted()).unwrap_or(false));
    }
}

impl Drop for Database {
    /// Releases the shared server's files. A writer that still runs may recreate some, which is harmless.
    fn drop(&mut self) {
        if self.topology == Topology::SharedMongod {
            let _ = RUNTIME.block_on(self.open_mongodb().drop().into_future());
        }
    }
}
