//! Child processes that a test can signal and restart. Each is killed when it is dropped.

use std::{
    env,
    ffi::{OsStr, OsString},
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    sync::atomic::{AtomicU32, Ordering},
};

use rustix::process::{Pid, Signal, kill_process};

use crate::wait_until_ok;

/// The unit of CPU times in `/proc/<pid>/stat` (`USER_HZ`).
const CLOCK_TICKS_PER_SECOND: f64 = 100.0;

/// Returns the path of the workspace's binary `name`, from the same build as the calling executable.
pub fn find_binary(name: &str) -> PathBuf {
    let current_executable = env::current_exe().unwrap();
    // Cargo puts test executables in a subdirectory of the directory that holds the binaries.
    let binary_path = current_executable
        .ancestors()
        .skip(1)
        .map(|directory| directory.join(name))
        .find(|path| path.is_file());
    binary_path.unwrap_or_else(|| panic!("binary {name} is not built; use tests/run"))
}

/// Runs a script in `tests/python`, and asserts that it succeeds and prints "all checks passed".
#[track_caller]
pub fn run_python_script(directory: &Path, script: &str, arguments: &[&str]) {
    let script = format!("{}/python/{script}", env!("CARGO_MANIFEST_DIR"));
    let mut check = ChildProcess::spawn(directory, "python3", &[&[script.as_str()], arguments].concat());
    assert!(
        check.wait().success() && check.read_output().contains("all checks passed"),
        "{}",
        check.read_output()
    );
}

/// Runs one scenario of `check_dashboard.py` in Chromium.
#[track_caller]
pub fn run_browser_scenario(directory: &Path, url: &str, scenario: &str) {
    let chromium = env::var("TIDEMILL_TEST_BROWSER").expect("use tests/run, which finds Chromium");
    run_python_script(directory, "check_dashboard.py", &[&chromium, url, scenario]);
}

pub struct ChildProcess {
    /// Unique within the test process. Unlike the PID, it does not change on a restart.
    pub id: u32,
    /// The subcommand for `tidemill`, and otherwise the executable's file name.
    pub name: String,
    /// A command that executes the remaining arguments in its own process, such as `env` or `prlimit`.
    wrapper: Vec<String>,
    executable: OsString,
    arguments: Vec<OsString>,
    log_path: PathBuf,
    child: Option<Child>,
}

impl ChildProcess {
    /// Starts `executable`, with stdout and stderr redirected to a log file in `directory`.
    pub fn spawn<A: AsRef<OsStr>>(
        directory: &Path,
        executable: impl AsRef<OsStr>,
        arguments: &[A],
    ) -> ChildProcess {
        static NEXT_ID: AtomicU32 = AtomicU32::new(0);
        let executable = executable.as_ref().to_owned();
        let arguments: Vec<OsString> =
            arguments.iter().map(|argument| argument.as_ref().to_owned()).collect();
        let subcommand = arguments
            .first()
            .and_then(|argument| argument.to_str())
            .filter(|_| Path::new(&executable).ends_with("tidemill"));
        let name = subcommand.map_or_else(
            || Path::new(&executable).file_name().unwrap().to_string_lossy().into_owned(),
            str::to_owned,
        );
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        let log_path = directory.join(format!("{name}-{id}.log"));
        let mut process =
            ChildProcess { id, name, wrapper: Vec::new(), executable, arguments, log_path, child: None };
        process.start();
        process
    }

    /// Starts `tidemill` with `directory` as its data directory.
    pub fn spawn_tidemill<A: AsRef<str>>(directory: &Path, arguments: &[A]) -> ChildProcess {
        let mut arguments: Vec<&OsStr> =
            arguments.iter().map(|argument| argument.as_ref().as_ref()).collect();
        arguments.extend(["--data-dir".as_ref(), directory.as_os_str()]);
        ChildProcess::spawn(directory, find_binary("tidemill"), &arguments)
    }

    /// Starts the process unless it is running. It inherits no `TIDEMILL_*` environment variable.
    pub fn start(&mut self) {
        if self.is_running() {
            return;
        }
        let log_file = File::options().create(true).append(true).open(&self.log_path).unwrap();
        let mut command_line = self.wrapper.iter().map(OsStr::new).chain([self.executable.as_os_str()]);
        let mut command = Command::new(command_line.next().unwrap());
        command.args(command_line);
        for (variable, _) in
            env::vars_os().filter(|(variable, _)| variable.to_string_lossy().starts_with("TIDEMILL_"))
        {
            command.env_remove(variable);
        }
        let child = command
            .args(&self.arguments)
            .stdin(Stdio::null())
            .stdout(log_file.try_clone().unwrap())
            .stderr(log_file)
            .spawn();
        self.child =
            Some(child.unwrap_or_else(|error| panic!("cannot start {}: {error}; use tests/run", self.name)));
    }

    /// Restarts the process as the last arguments of `wrapper`, which also applies to later starts.
    pub fn restart_with_wrapper(&mut self, wrapper: Vec<String>) {
        self.kill();
        self.wrapper = wrapper;
        self.start();
    }

    pub fn is_running(&mut self) -> bool {
        self.child.as_mut().is_some_and(|child| child.try_wait().unwrap().is_none())
    }

    /// Panics if the process has exited or was killed.
    #[track_caller]
    pub fn assert_running(&mut self) {
        let exit_status = self.child.as_mut().map(|child| child.try_wait().unwrap());
        match exit_status {
            Some(None) => {}
            Some(Some(status)) => panic!("process {} is not running: {status}", self.name),
            None => panic!("process {} is not running: the test killed it", self.name),
        }
    }

    /// Returns whether the process has ended by any means other than [`ChildProcess::kill`].
    pub fn has_exited(&mut self) -> bool {
        self.child.is_some() && !self.is_running()
    }

    pub fn pid(&self) -> u32 {
        self.child.as_ref().expect("the process has not been killed").id()
    }

    pub fn send_signal(&mut self, signal: Signal) {
        if self.is_running() {
            let _ = kill_process(Pid::from_raw(self.pid() as i32).unwrap(), signal);
        }
    }

    pub fn kill(&mut self) {
        self.send_signal(Signal::KILL);
        if let Some(mut child) = self.child.take() {
            child.wait().unwrap();
        }
    }

    /// Sends `signal` and waits for the process to exit.
    pub fn stop(&mut self, signal: Signal) -> ExitStatus {
        self.send_signal(signal);
        self.wait()
    }

    pub fn wait(&mut self) -> ExitStatus {
        let child = self.child.as_mut().expect("the process has not been killed");
        wait_until_ok(|| {
            child.try_wait().unwrap().ok_or_else(|| format!("process {} has not exited", self.name))
        })
    }

    /// Returns stdout and stderr, including the output from before any restart.
    pub fn read_output(&self) -> String {
        String::from_utf8_lossy_owned(fs::read(&self.log_path).unwrap_or_default())
    }

    /// Waits for a complete line of output that contains `text`, and returns the first one.
    #[track_caller]
    pub fn wait_for_line(&self, text: &str) -> String {
        wait_until_ok(|| {
            let output = self.read_output();
            let line = output.split_inclusive('\n').find(|line| line.contains(text) && line.ends_with('\n'));
            line.map(|line| line.trim_end().to_owned())
                .ok_or_else(|| format!("process {} has not printed {text:?}", self.name))
        })
    }

    /// The user and system CPU time of the process since its last start.
    pub fn cpu_seconds(&self) -> f64 {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.pid())).unwrap();
        // `utime` and `stime` are the 12th and 13th fields after the command name, which may contain spaces.
        stat.rsplit(") ")
            .next()
            .unwrap()
            .split(' ')
            .skip(11)
            .take(2)
            .map(|ticks| ticks.parse::<f64>().unwrap())
            .sum::<f64>()
            / CLOCK_TICKS_PER_SECOND
    }

    /// The peak resident set size, in MiB.
    pub fn peak_megabytes(&self) -> f64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        let kilobytes = status
            .lines()
            .find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB")?.parse::<f64>().ok());
        kilobytes.unwrap() / 1024.0
    }
}

impl Drop for ChildProcess {
    /// Kills the process, and prints the end of its output if the test is failing.
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let output = self.read_output();
            let line_count = if self.name.starts_with("mongo") { 2 } else { 12 };
            let last_lines: Vec<_> = output.lines().rev().take(line_count).collect();
            for line in last_lines.iter().rev() {
                eprintln!("[{}] {}", self.name, &line[..line.floor_char_boundary(300)]);
            }
        }
    }
}
