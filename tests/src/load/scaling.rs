//! The sustained throughput of writers that have a CPU quota.

use std::{
    fs,
    path::{Path, PathBuf},
    thread::sleep,
    time::{Duration, Instant},
};

use rand::{SeedableRng, rngs::StdRng};
use tidemill_core::{HOUR, SECOND, SeriesKind};

use super::workload::generate_one_second;
use crate::{ChildProcess, Pipeline, Topology, database::CollectionStats, now};

const SOURCE_COUNT: usize = 8;
const MAX_JOURNAL_BYTES_PER_WRITER: i64 = 2 << 20;
const MAX_PENDING_BATCHES_PER_WRITER: u64 = 8;

/// Returns the number of readings per second that `writer_count` writers store and compact.
///
/// A source commits only while its outbox and the journal are below their limits, so the rate is sustainable
/// indefinitely. A warm-up of `seconds / 2` precedes the measurement.
pub fn measure_throughput(kind: SeriesKind, writer_count: usize, cpu_percent: u32, seconds: u64) -> f64 {
    // Declared before `pipeline`, because a cgroup can be removed only after its process has exited.
    let mut cpu_quotas = Vec::new();
    let mut pipeline = Pipeline::start_with_default_compaction(Topology::Standalone);
    pipeline.writer_flags.push("--fold-interval=2s".to_owned());
    for _ in 0..writer_count {
        let writer = pipeline.add_writer(kind);
        writer.http.wait_until_ready();
        cpu_quotas.push(CpuQuota::apply(&writer.process, cpu_percent));
    }
    let mongodb = pipeline.database.open_mongodb();
    let producers: Vec<_> =
        (0..SOURCE_COUNT).map(|source_index| pipeline.start_producer(&format!("s{source_index}"))).collect();
    let mut rng = StdRng::seed_from_u64(1);
    let warm_up = Duration::from_secs(seconds / 2);
    let mut source_times = [now() - 1000 * HOUR; SOURCE_COUNT];
    let mut reading_count = 0;

    let started_at = Instant::now();
    while started_at.elapsed() < warm_up + Duration::from_secs(seconds) {
        let journal_bytes = CollectionStats::read(&mongodb, &format!("{kind}_journal")).size;
        if journal_bytes < MAX_JOURNAL_BYTES_PER_WRITER * writer_count as i64 {
            for (source_index, producer) in producers.iter().enumerate() {
                for _ in
                    producer.count_pending_batches()..MAX_PENDING_BATCHES_PER_WRITER * writer_count as u64
                {
                    source_times[source_index] += SECOND;
                    let readings =
                        generate_one_second(kind, source_index, source_times[source_index], &mut rng);
                    producer.commit(&readings);
                    if started_at.elapsed() > warm_up {
                        reading_count += readings.reading_count();
                    }
                }
            }
        }
        sleep(Duration::from_millis(20));
    }
    reading_count as f64 / (started_at.elapsed() - warm_up).as_secs_f64()
}

/// A cgroup that limits one process to a percentage of one core.
struct CpuQuota {
    cgroup_directory: PathBuf,
}

impl CpuQuota {
    fn apply(process: &ChildProcess, cpu_percent: u32) -> CpuQuota {
        let cgroup_v1_root = Path::new("/sys/fs/cgroup/cpu");
        let (cgroup_root, quota_file) = if cgroup_v1_root.exists() {
            (cgroup_v1_root, "cpu.cfs_quota_us")
        } else {
            (Path::new("/sys/fs/cgroup"), "cpu.max")
        };
        let quota =
            CpuQuota { cgroup_directory: cgroup_root.join(format!("tidemill-trial-{}", process.pid())) };
        // The quota is in microseconds per scheduler period, which is 100 ms by default.
        let quota_micros = cpu_percent * 1000;
        fs::create_dir(&quota.cgroup_directory)
            .and_then(|()| fs::write(quota.cgroup_directory.join(quota_file), quota_micros.to_string()))
            .and_then(|()| fs::write(quota.cgroup_directory.join("cgroup.procs"), process.pid().to_string()))
            .expect("setting a CPU quota requires root and a writable /sys/fs/cgroup");
        quota
    }
}

impl Drop for CpuQuota {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.cgroup_directory);
    }
}
