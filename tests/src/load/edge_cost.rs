//! The CPU time, memory and disk writes of `tidemill-edge`.

use std::{
    fs::{self, File},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::Command,
    thread::sleep,
    time::Duration,
};

use rustix::fs::{major, minor};
use tidemill_bus::{Outbox, Priority};

use crate::{
    ApiClient, ChildProcess, Pipeline, Topology, allocate_port, build_samples, find_binary,
    format_loopback_address, now, wait_until,
};

const WARM_UP: Duration = Duration::from_secs(3);
const SECTOR_BYTES: f64 = 512.0;

pub fn print_edge_cost(seconds: u64) {
    let pipeline = Pipeline::start(Topology::Embedded, 1);
    print_real_time_cost(&pipeline, seconds);
    let (_simulator, brickd_port) = start_office_simulator(&pipeline, "100");
    print_high_rate_cost(&pipeline, brickd_port, seconds.min(30));
    print_backlog_memory(&pipeline, brickd_port);
}

/// Measures two edges that record the office simulation, with flush intervals of 1 s and 10 s.
fn print_real_time_cost(pipeline: &Pipeline, seconds: u64) {
    let (_simulator, brickd_port) = start_office_simulator(pipeline, "1");
    let flush_intervals = ["1s", "10s"];
    let devices = flush_intervals.map(|interval| LoopDevice::mount(&pipeline.path().join(interval)));
    let [default_edge, _slow_flush_edge] = flush_intervals
        .map(|interval| start_edge(pipeline, interval, brickd_port, &["--flush-interval", interval]).0);
    // Until the outbox's write-ahead log reaches its full size, each commit extends the file, which causes
    // additional writes.
    sleep(Duration::from_secs(seconds.min(400)));
    let [cpu_fraction, byte_rates @ ..] = measure_rates(seconds, || {
        [default_edge.cpu_seconds(), devices[0].read_written_bytes(), devices[1].read_written_bytes()]
    });
    let [default_gigabytes, slow_flush_gigabytes] = byte_rates.map(|byte_rate| byte_rate * 86_400.0 / 1e9);
    println!("office: {:.2}% of a core, {:.1} MB", cpu_fraction * 100.0, default_edge.peak_megabytes());
    println!(
        "written a day: {default_gigabytes:.2} GB, and {slow_flush_gigabytes:.2} GB with a flush every 10 s"
    );
}

/// Compares the CPU usage of the edge with that of a Python script that forwards the same callbacks.
fn print_high_rate_cost(pipeline: &Pipeline, brickd_port: u16, seconds: u64) {
    let (edge, edge_http) = start_edge(pipeline, "fast", brickd_port, &[]);
    let script_path = format!("{}/python/forward_callbacks.py", env!("CARGO_MANIFEST_DIR"));
    let script_arguments = [script_path, brickd_port.to_string(), pipeline.mqtt_port.to_string()];
    let script = ChildProcess::spawn(pipeline.path(), "python3", &script_arguments);
    let [callback_rate, edge_cpu_fraction, script_cpu_fraction] = measure_rates(seconds, || {
        [
            edge_http.get_metric("tidemill_edge_accepted_readings_total"),
            edge.cpu_seconds(),
            script.cpu_seconds(),
        ]
    });
    println!(
        "{callback_rate:.0} callbacks/s: {:.1}% of a core, and the script {:.1}%",
        edge_cpu_fraction * 100.0,
        script_cpu_fraction * 100.0
    );
}

fn print_backlog_memory(pipeline: &Pipeline, brickd_port: u16) {
    const BATCH_COUNT: i64 = 20_000;
    const SAMPLES_PER_BATCH: i64 = 1000;
    const SAMPLE_INTERVAL_MS: i64 = 100;

    let outbox = Outbox::open(&pipeline.path().join("late/edge/outbox.sqlite")).unwrap();
    let start = now() - BATCH_COUNT * SAMPLES_PER_BATCH * SAMPLE_INTERVAL_MS;
    for batch_index in 0..BATCH_COUNT {
        let batch_start = start + batch_index * SAMPLES_PER_BATCH * SAMPLE_INTERVAL_MS;
        let samples =
            (0..SAMPLES_PER_BATCH).map(|index| (batch_start + index * SAMPLE_INTERVAL_MS, index as f64));
        outbox.commit(&build_samples("late/a/sound", samples), start, Priority::Backlog).unwrap();
    }
    drop(outbox);
    let (edge, edge_http) = start_edge(pipeline, "late", brickd_port, &[]);
    // The backlog gauge is 0 until the edge first updates it.
    sleep(Duration::from_secs(1));
    wait_until("the backlog is delivered", || {
        edge_http.get_metric("tidemill_edge_backlog_readings") < 10_000.0
    });
    println!("delivering a backlog of 20 million readings: {:.1} MB", edge.peak_megabytes());
}

/// Starts an edge whose data directory is the subdirectory `site` of the pipeline's directory.
fn start_edge(
    pipeline: &Pipeline,
    site: &str,
    brickd_port: u16,
    extra_flags: &[&str],
) -> (ChildProcess, ApiClient) {
    let http = ApiClient::new(allocate_port());
    let mut flags = vec![
        format!("--data-dir={}", pipeline.path().join(site).display()),
        format!("--site={site}"),
        format!("--broker={}", pipeline.broker_url()),
        format!("--http-listen={}", format_loopback_address(http.port)),
        format!("--brickd={}", format_loopback_address(brickd_port)),
    ];
    flags.extend(extra_flags.iter().map(ToString::to_string));
    let edge = ChildProcess::spawn(pipeline.path(), find_binary("tidemill-edge"), &flags);
    http.wait_until_ready();
    (edge, http)
}

/// Returns the simulator and its brickd port.
fn start_office_simulator(pipeline: &Pipeline, speed: &str) -> (ChildProcess, u16) {
    let port = allocate_port();
    let address = format_loopback_address(port);
    let simulator = pipeline.spawn_tidemill(&["sim", "office", "--listen", &address, "--speed", speed]);
    simulator.wait_for_line("listening");
    (simulator, port)
}

/// Returns the increase per second of each counter, measured over `seconds` after a warm-up.
fn measure_rates<const N: usize>(seconds: u64, read_counters: impl Fn() -> [f64; N]) -> [f64; N] {
    sleep(WARM_UP);
    let initial_values = read_counters();
    sleep(Duration::from_secs(seconds));
    let final_values = read_counters();
    std::array::from_fn(|index| (final_values[index] - initial_values[index]) / seconds as f64)
}

/// An ext4 file system on its own loop device. The device's statistics count every write that an SD card would
/// receive, including those of the file system's journal.
struct LoopDevice {
    mount_point: PathBuf,
    statistics_path: PathBuf,
}

impl LoopDevice {
    fn mount(mount_point: &Path) -> LoopDevice {
        let image_path = mount_point.with_extension("image");
        fs::create_dir_all(mount_point).unwrap();
        File::create(&image_path).unwrap().set_len(1 << 30).unwrap();
        let run_command = |command: &mut Command| {
            assert!(
                command.status().is_ok_and(|status| status.success()),
                "{command:?} failed; measuring disk writes requires root, mkfs.ext4 and a loop device"
            );
        };
        run_command(
            Command::new("mkfs.ext4")
                .args(["-qE", "lazy_itable_init=0,lazy_journal_init=0"])
                .arg(&image_path),
        );
        run_command(Command::new("mount").args(["-o", "loop,noatime"]).args([&image_path, mount_point]));
        let device_id = fs::metadata(mount_point).unwrap().dev();
        LoopDevice {
            mount_point: mount_point.to_owned(),
            statistics_path: format!("/sys/dev/block/{}:{}/stat", major(device_id), minor(device_id)).into(),
        }
    }

    fn read_written_bytes(&self) -> f64 {
        let statistics = fs::read_to_string(&self.statistics_path).unwrap();
        let written_sectors: f64 = statistics.split_whitespace().nth(6).unwrap().parse().unwrap();
        written_sectors * SECTOR_BYTES
    }
}

impl Drop for LoopDevice {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(&self.mount_point).status();
    }
}
