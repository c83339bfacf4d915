//! The processes, network proxies and disks into which faults are injected.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::{Arc, RwLock},
    thread::sleep,
    time::Duration,
};

use rustix::process::Signal;
use tidemill_bus::Outbox;

use super::{
    edge_ledger::create_outbox_with_ledger,
    ledger::{Ledger, get_finish_marker_path},
    query_bursts::API_MEMORY_CAP_BYTES,
    workload::{SOURCE_COUNT, Workload},
};
use crate::{
    ApiClient, ChildProcess, Disk, Pipeline, Proxy, Topology, allocate_port,
    clock::{build_faketime_variables, write_clock_offset},
    find_binary, format_loopback_address,
    pipeline::build_store_flags,
    wait_until,
};

const EDGE_SERIES: &str = "office/Snd/sound_intensity";

/// Fields are dropped in order, so the processes are killed before their disks are unmounted.
pub struct Deployment {
    /// The processes that generate the workload.
    pub sources: Vec<ChildProcess>,
    pub edge: ChildProcess,
    simulator: ChildProcess,
    /// From the sources and the edge to the broker, from the writers to the broker, and, where the topology
    /// allows it, from the writers to MongoDB.
    pub proxies: Vec<Proxy>,
    pub outbox_disk: Disk,
    pub pipeline: Pipeline,
    pub ledger_paths: Vec<PathBuf>,
    pub edge_outbox_path: PathBuf,
    pub workload: Workload,
    /// The number of readings that damage to the store has lost, all within reported ranges.
    pub lost_reading_count: usize,
    /// The readers hold it for each check. A fault that may lose readings holds it exclusively until they are restored.
    pub check_lock: Arc<RwLock<()>>,
    edge_http: ApiClient,
}

impl Deployment {
    pub fn start(topology: Topology, workload: Workload) -> Deployment {
        let mut pipeline = Pipeline::start_storage_and_api(topology, true);
        pipeline.start_broker();
        let source_proxy = Proxy::start(pipeline.mqtt_port);
        let source_mqtt_port = source_proxy.port;
        let mut proxies = vec![source_proxy];
        proxies.extend(start_proxied_writers(&mut pipeline));

        let outbox_disk = Disk::mount(&pipeline.path().join("outboxes"));
        let outbox_directory = outbox_disk.path().display();
        let ledger_paths: Vec<_> = (0..SOURCE_COUNT)
            .map(|source_index| pipeline.path().join(format!("ledger{source_index}")))
            .collect();
        let spawn_source = |(source_index, ledger_path): (usize, &PathBuf)| {
            let arguments = [
                "source".to_owned(),
                format!("--index={source_index}"),
                format!("--outbox-dir={outbox_directory}"),
                format!("--ledger={}", ledger_path.display()),
                format!("--mqtt-port={source_mqtt_port}"),
                format!("--seed={}", workload.seed),
                format!("--burst={}", workload.readings_per_commit),
            ];
            ChildProcess::spawn(pipeline.path(), find_binary("tidemill-trial"), &arguments)
        };
        let sources = ledger_paths.iter().enumerate().map(spawn_source).collect();

        let brickd_address = format_loopback_address(allocate_port());
        let edge_http = ApiClient::new(allocate_port());
        let simulator =
            pipeline.spawn_tidemill(&["sim", "office", "--listen", &brickd_address, "--speed", "10"]);
        let edge_outbox_path = outbox_disk.path().join("edge/outbox.sqlite");
        create_outbox_with_ledger(&edge_outbox_path);
        let edge_flags = [
            format!("--brickd={brickd_address}"),
            format!("--broker=mqtt://{}", format_loopback_address(source_mqtt_port)),
            format!("--data-dir={outbox_directory}"),
            format!("--http-listen={}", format_loopback_address(edge_http.port)),
            "--flush-interval=200ms".to_owned(),
        ];
        let edge = ChildProcess::spawn(pipeline.path(), find_binary("tidemill-edge"), &edge_flags);
        let mut deployment = Deployment {
            sources,
            edge,
            simulator,
            proxies,
            outbox_disk,
            pipeline,
            ledger_paths,
            edge_outbox_path,
            workload,
            lost_reading_count: 0,
            check_lock: Arc::default(),
            edge_http,
        };
        let directory = deployment.pipeline.path().to_owned();
        for process in deployment.list_processes().filter(|process| !process.name.starts_with("mongo")) {
            restart_with_fake_clock(process, &directory);
        }
        // The edge's ledger has no clock corrections, so the edge must get the time before any clock is stepped.
        deployment.pipeline.api.wait_for_samples(EDGE_SERIES, 1);
        deployment
    }

    /// Returns the API and the writers.
    pub fn list_store_clients(&mut self) -> impl Iterator<Item = &mut ChildProcess> {
        let Pipeline { api_server, writers, .. } = &mut self.pipeline;
        writers.iter_mut().map(|writer| &mut writer.process).chain([api_server])
    }

    /// Sets the offset of the wall clock of the process with `process_id`. It takes effect within a second.
    pub fn set_clock_offset(&self, process_id: u32, offset_seconds: i64) {
        write_clock_offset(&get_clock_offset_path(self.pipeline.path(), process_id), offset_seconds);
    }

    /// Returns every process that a fault can target, which excludes the simulator.
    pub fn list_processes(&mut self) -> impl Iterator<Item = &mut ChildProcess> {
        let Pipeline { broker, api_server, database, writers, .. } = &mut self.pipeline;
        let database_servers = database.servers.iter_mut().map(|(server, _)| server);
        database_servers
            .chain(broker)
            .chain([api_server])
            .chain(&mut self.sources)
            .chain([&mut self.edge])
            .chain(writers.iter_mut().map(|writer| &mut writer.process))
    }

    /// Acts as a restart policy: `mongod` exits when its disk is full, and no process can start on a full disk.
    pub fn restart_exited_processes(&mut self) {
        for process in self.list_processes() {
            if process.has_exited() {
                process.start();
            }
        }
    }

    pub fn assert_no_panics(&mut self) {
        for process in self.list_processes().filter(|process| !process.name.starts_with("mongo")) {
            let output = process.read_output();
            // The threads of the tinkerforge crate may panic when a socket closes.
            let is_panic = |line: &str| line.contains("panicked") && !line.contains("tinkerforge-");
            let panic_line =
                output.lines().find(|line| is_panic(line) || line.contains("memory allocation of"));
            assert_eq!(panic_line, None, "process {} panicked", process.name);
        }
    }

    /// Stops the generation of readings, and waits until every outbox is empty.
    pub fn drain_outboxes(&mut self) {
        self.simulator.stop(Signal::TERM);
        for ledger_path in &self.ledger_paths {
            fs::write(get_finish_marker_path(ledger_path), "").unwrap();
        }
        let is_drained =
            |ledger: Ledger| ledger.is_finished && ledger.acknowledged_count == ledger.accepted_count;
        wait_until("the outboxes of the sources are empty", || {
            self.ledger_paths.iter().all(|path| is_drained(Ledger::read(path)))
        });
        wait_until("the edge reports that brickd is unreachable", || {
            self.edge_http.request("/readyz", &[]).is_ok_and(|(_, body)| body.contains("brickd at"))
        });
        // The outbox is inspected only while the edge is stopped, so that no commit can follow the check.
        wait_until("the outbox of the edge is empty", || {
            self.edge.start();
            sleep(Duration::from_secs(1));
            self.edge.stop(Signal::TERM);
            is_outbox_empty(&self.edge_outbox_path)
        });
    }
}

fn get_clock_offset_path(directory: &Path, process_id: u32) -> PathBuf {
    directory.join(format!("clock-{process_id}"))
}

/// Gives `process` a wall clock of its own, and the API also its memory cap.
pub fn restart_with_fake_clock(process: &mut ChildProcess, directory: &Path) {
    let offset_path = get_clock_offset_path(directory, process.id);
    write_clock_offset(&offset_path, 0);
    let mut wrapper = Vec::new();
    if process.name == "api" {
        wrapper.extend(["prlimit".to_owned(), format!("--data={API_MEMORY_CAP_BYTES}")]);
    }
    wrapper.extend(["env", "FAKETIME_CACHE_DURATION=1", "FAKETIME_DISABLE_SHM=1"].map(str::to_owned));
    wrapper.extend(build_faketime_variables(&offset_path));
    process.restart_with_wrapper(wrapper);
}

/// Starts two writers of each kind that connect through proxies, and returns those proxies.
fn start_proxied_writers(pipeline: &mut Pipeline) -> Vec<Proxy> {
    let broker_proxy = Proxy::start(pipeline.mqtt_port);
    pipeline.writer_flags = vec![
        "--fold-interval=1s".to_owned(),
        format!("--broker=mqtt://{}", format_loopback_address(broker_proxy.port)),
    ];
    let mut proxies = vec![broker_proxy];
    let mut store_uri = pipeline.database.uri.clone();
    // A client of a replica set discovers the members' own addresses, and would bypass a proxy.
    if matches!(pipeline.database.topology, Topology::Standalone | Topology::Sharded)
        && let Some((_, server_port)) = pipeline.database.servers.last()
    {
        let database_proxy = proxies.push_mut(Proxy::start(*server_port));
        store_uri = Some(format!("mongodb://{}/tidemill", format_loopback_address(database_proxy.port)));
    }
    pipeline.writer_flags.extend(build_store_flags(store_uri.as_deref()));
    pipeline.add_writers(2);
    proxies
}

fn is_outbox_empty(outbox_path: &Path) -> bool {
    Outbox::open(outbox_path).unwrap().read_backlog_stats().unwrap().batch_count == 0
}
