//! A fake wall clock for child processes, based on libfaketime. Their monotonic clocks are not affected.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use tidemill_core::{DurationMs, Timestamp};
use tidemill_service::host_clock::get_uptime_ms;

use crate::{ChildProcess, find_binary, now};

/// Returns the arguments of `env` that add the offset in the file `offset_path` to a program's wall clock.
pub(crate) fn build_faketime_variables(offset_path: &Path) -> Vec<String> {
    let libfaketime_path =
        env::var("TIDEMILL_TEST_FAKETIME").expect("use tests/run, which finds libfaketime");
    vec![
        format!("LD_PRELOAD={libfaketime_path}"),
        format!("FAKETIME_TIMESTAMP_FILE={}", offset_path.display()),
        "FAKETIME_DONT_FAKE_MONOTONIC=1".to_owned(),
        "FAKETIME_FORCE_MONOTONIC_FIX=0".to_owned(),
    ]
}

pub(crate) fn write_clock_offset(offset_path: &Path, offset_seconds: i64) {
    let temporary_path = offset_path.with_extension("new");
    fs::write(&temporary_path, format!("{offset_seconds:+}\n")).unwrap();
    fs::rename(temporary_path, offset_path).unwrap();
}

pub struct FakeSystemClock {
    directory: PathBuf,
    /// The fake time minus the real time.
    pub offset_ms: DurationMs,
}

impl FakeSystemClock {
    pub fn new(directory: &Path, time: Timestamp) -> FakeSystemClock {
        let mut clock = FakeSystemClock { directory: directory.to_owned(), offset_ms: 0 };
        clock.set(time);
        clock.reboot();
        clock
    }

    /// Sets the clock to at most one second after `time`, since the offset is in whole seconds.
    pub fn set(&mut self, time: Timestamp) {
        self.set_offset_seconds((time - now()).div_euclid(1000) + 1);
    }

    pub fn set_offset_seconds(&mut self, offset_seconds: i64) {
        self.offset_ms = offset_seconds * 1000;
        write_clock_offset(&self.directory.join("clock"), offset_seconds);
    }

    /// Generates a new boot ID for the processes that are spawned later.
    pub fn reboot(&self) {
        fs::write(self.directory.join("boot_id"), rand::random::<u64>().to_string()).unwrap();
    }

    /// Restores the real time and creates systemd-timesyncd's `synchronized` file, which is visible to the
    /// processes of [`FakeSystemClock::spawn_tidemill_after_boot`].
    pub fn synchronize(&mut self) {
        self.set_offset_seconds(0);
        fs::write(self.directory.join("timesync/synchronized"), "").unwrap();
    }

    /// Starts `tidemill` as on a host without systemd-timesyncd. The clock's directory is its data directory.
    pub fn spawn_tidemill(&self, arguments: &[&str]) -> ChildProcess {
        self.spawn_in_namespace(
            "[ ! -d /run/systemd/timesync ] || mount -t tmpfs tmpfs /run/systemd; exec",
            arguments,
        )
    }

    /// Starts `tidemill` as on a host that booted seconds ago and whose first time synchronization is pending.
    pub fn spawn_tidemill_after_boot(&self, arguments: &[&str]) -> ChildProcess {
        fs::create_dir_all(self.directory.join("timesync")).unwrap();
        let shell_prefix = format!(
            "mount -t tmpfs tmpfs /run && mkdir /run/systemd && ln -s '{}/timesync' /run/systemd || exit
            exec unshare --time --kill-child --boottime=-{}",
            self.directory.display(),
            get_uptime_ms() / 1000 - 1
        );
        self.spawn_in_namespace(&shell_prefix, arguments)
    }

    /// Starts `tidemill` under libfaketime, in a mount namespace with this clock's boot ID. `shell_prefix` is
    /// a shell script that ends with `exec` and any wrapper command; the `tidemill` command is appended to it.
    fn spawn_in_namespace(&self, shell_prefix: &str, arguments: &[&str]) -> ChildProcess {
        let script =
            format!(r#"mount --bind "$0" /proc/sys/kernel/random/boot_id || exit; {shell_prefix} env "$@""#);
        let boot_id_path = self.directory.join("boot_id").display().to_string();
        let mut env_arguments = build_faketime_variables(&self.directory.join("clock"));
        env_arguments.extend([
            "FAKETIME_NO_CACHE=1".to_owned(),
            find_binary("tidemill").display().to_string(),
            format!("--data-dir={}", self.directory.display()),
        ]);
        let mut unshare_arguments = vec!["--mount", "sh", "-c", &script, &boot_id_path];
        unshare_arguments.extend(env_arguments.iter().map(String::as_str));
        unshare_arguments.extend(arguments);
        ChildProcess::spawn(&self.directory, "unshare", &unshare_arguments)
    }
}
