//! The broker, the writers and the API as separate processes that share one database.

use std::path::Path;

use tempfile::TempDir;
use tidemill_bus::Readings;
use tidemill_core::SeriesKind;

use crate::{
    ApiClient, ChildProcess, Database, Disk, TestProducer, Topology, allocate_port, format_loopback_address,
};

pub struct Writer {
    pub kind: SeriesKind,
    pub process: ChildProcess,
    pub http: ApiClient,
}

/// Fields are dropped in order, so the processes are killed before their files are deleted.
pub struct Pipeline {
    pub writers: Vec<Writer>,
    pub broker: Option<ChildProcess>,
    pub api_server: ChildProcess,
    pub database: Database,
    pub api: ApiClient,
    pub mqtt_port: u16,
    /// The flags of each writer that is added later. Running writers are not affected.
    pub writer_flags: Vec<String>,
    /// The tmpfs that holds the database files, if the pipeline uses a dedicated disk.
    pub disk: Option<Disk>,
    directory: TempDir,
}

/// Returns `--store <uri>`, or no flags for the embedded store.
pub(crate) fn build_store_flags(uri: Option<&str>) -> Vec<String> {
    uri.into_iter().flat_map(|uri| ["--store".to_owned(), uri.to_owned()]).collect()
}

impl Pipeline {
    /// Starts all services. The writers use a compaction interval of 300 ms.
    pub fn start(topology: Topology, writers_per_kind: usize) -> Pipeline {
        let mut pipeline = Pipeline::start_storage_and_api(topology, false);
        pipeline.start_broker();
        pipeline.add_writers(writers_per_kind);
        pipeline
    }

    /// Starts all services but the writers. Writers that are added later use the default compaction interval.
    pub(crate) fn start_with_default_compaction(topology: Topology) -> Pipeline {
        let mut pipeline = Pipeline::start(topology, 0);
        pipeline.writer_flags.retain(|flag| !flag.starts_with("--fold-interval"));
        pipeline
    }

    /// With `use_dedicated_disk`, the database files are on [`Pipeline::disk`], which a test can fill.
    pub fn start_storage_and_api(topology: Topology, use_dedicated_disk: bool) -> Pipeline {
        let directory = TempDir::with_prefix("tidemill-").unwrap();
        let disk = use_dedicated_disk.then(|| Disk::mount(&directory.path().join("store")));
        let database = Database::start(topology, directory.path());
        let api = ApiClient::new(allocate_port());
        let mqtt_port = allocate_port();
        let mut connection_flags = vec![format!("--broker=mqtt://{}", format_loopback_address(mqtt_port))];
        connection_flags.extend(build_store_flags(database.uri.as_deref()));

        let api_command = ["api".to_owned(), format!("--http-listen={}", format_loopback_address(api.port))];
        let api_server =
            ChildProcess::spawn_tidemill(directory.path(), &[&api_command, &connection_flags[..]].concat());
        api.wait_until_ready();

        let mut writer_flags = vec!["--fold-interval=300ms".to_owned()];
        writer_flags.extend(connection_flags);
        Pipeline {
            writers: Vec::new(),
            broker: None,
            api_server,
            database,
            api,
            mqtt_port,
            writer_flags,
            disk,
            directory,
        }
    }

    pub fn path(&self) -> &Path {
        self.directory.path()
    }

    pub fn broker_url(&self) -> String {
        format!("mqtt://{}", format_loopback_address(self.mqtt_port))
    }

    pub fn start_broker(&mut self) {
        let broker =
            self.spawn_tidemill(&["broker", "--mqtt-listen", &format_loopback_address(self.mqtt_port)]);
        broker.wait_for_line("listening");
        self.broker = Some(broker);
    }

    pub fn broker(&mut self) -> &mut ChildProcess {
        self.broker.as_mut().expect("a broker has been started")
    }

    /// Starts a writer without waiting until it is ready.
    pub fn add_writer(&mut self, kind: SeriesKind) -> &mut Writer {
        let http = ApiClient::new(allocate_port());
        let subcommand = match kind {
            SeriesKind::Stream => "stream-writer",
            SeriesKind::Event => "bucket-writer",
        };
        let command =
            [subcommand.to_owned(), format!("--http-listen={}", format_loopback_address(http.port))];
        let process = self.spawn_tidemill(&[&command, &self.writer_flags[..]].concat());
        self.writers.push_mut(Writer { kind, process, http })
    }

    /// Starts the writers and waits until all writers are ready.
    pub fn add_writers(&mut self, writers_per_kind: usize) {
        for kind in SeriesKind::ALL.repeat(writers_per_kind) {
            self.add_writer(kind);
        }
        self.writers.iter().for_each(|writer| writer.http.wait_until_ready());
    }

    pub fn spawn_tidemill<A: AsRef<str>>(&self, arguments: &[A]) -> ChildProcess {
        ChildProcess::spawn_tidemill(self.path(), arguments)
    }

    /// Runs a `tidemill` subcommand with the connection flags that it needs. Returns its output, as `Err` if
    /// the exit status is not 0.
    pub fn run_command(&self, arguments: &[&str]) -> Result<String, String> {
        let mut arguments: Vec<_> = arguments.iter().map(ToString::to_string).collect();
        match arguments[0].as_str() {
            "check" | "delete" | "device" | "rejects" | "rename" | "backup" => {
                arguments.extend(build_store_flags(self.database.uri.as_deref()))
            }
            "query" | "advise" | "export" | "status" => {
                arguments.push(format!("--api=http://{}", format_loopback_address(self.api.port)))
            }
            "import" => arguments.extend([
                format!("--api=http://{}", format_loopback_address(self.api.port)),
                format!("--broker={}", self.broker_url()),
            ]),
            _ => arguments.push(format!("--broker={}", self.broker_url())),
        }
        let mut process = self.spawn_tidemill(&arguments);
        if process.wait().success() { Ok(process.read_output()) } else { Err(process.read_output()) }
    }

    /// Writes the configuration file of each writer that is added later.
    pub fn configure(&mut self, config_toml: &str) {
        let path = self.path().join("tidemill.toml");
        std::fs::write(&path, config_toml).unwrap();
        self.writer_flags.retain(|flag| !flag.starts_with("--config"));
        self.writer_flags.push(format!("--config={}", path.display()));
    }

    /// Publishes `readings` from a new source, and waits until the writers have acknowledged them.
    pub fn ingest(&self, readings: impl IntoIterator<Item = Readings>) {
        let producer = self.start_producer(&format!("once-{:x}", rand::random::<u32>()));
        readings.into_iter().for_each(|readings| producer.commit(&readings));
        producer.wait_until_acknowledged();
    }

    pub fn start_producer(&self, name: &str) -> TestProducer {
        TestProducer::start(self.path(), name, self.mqtt_port)
    }
}
