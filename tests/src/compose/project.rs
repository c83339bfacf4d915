//! A Docker Compose project that is removed, with its volumes, when it is dropped.

use std::{collections::BTreeMap, process::Command};

use serde_json::Value;
use tempfile::TempDir;

use crate::{ApiClient, ChildProcess, allocate_port};

pub const MONGO_IMAGE: &str = "tidemill-substitute-mongo";
pub const TIDEMILL_IMAGE: &str = "tidemill-under-test";

/// A series that the project's simulator generates.
pub const SOUND_SERIES: &str = "simulated/kitchen_door/sound_intensity";

pub struct ComposeProject {
    name: String,
    /// The environment variables of each `docker compose` command.
    pub environment: BTreeMap<&'static str, String>,
    /// The Compose files that are applied after `docker-compose.yml`.
    pub override_files: Vec<String>,
    pub api: ApiClient,
    pub mqtt_port: u16,
    /// The containers and networks that the test created outside Compose, and must remove itself.
    extra_containers: Vec<String>,
    extra_networks: Vec<String>,
}

/// Returns stdout, or an error with stdout and stderr if the exit status is not 0.
fn capture_output(command: &mut Command) -> Result<String, String> {
    let output = command.output().map_err(|error| format!("cannot run docker: {error}"))?;
    let [stdout, stderr] = [output.stdout, output.stderr].map(String::from_utf8_lossy_owned);
    if output.status.success() { Ok(stdout) } else { Err(format!("{command:?} failed:\n{stdout}{stderr}")) }
}

pub fn run_docker(arguments: &[&str]) -> Result<String, String> {
    capture_output(Command::new("docker").args(arguments))
}

/// Formats the Docker object `name` with the Go template `template`. `object_type` is `container`, `image` or
/// `network`.
#[track_caller]
pub fn inspect_object(object_type: &str, name: &str, template: &str) -> String {
    run_docker(&[object_type, "inspect", &format!("--format={template}"), name]).unwrap().trim().to_owned()
}

impl ComposeProject {
    pub fn new(label: &str) -> ComposeProject {
        let api = ApiClient::new(allocate_port());
        let mqtt_port = allocate_port();
        let environment = BTreeMap::from([
            ("BUILD_IMAGE", "tidemill-substitute-build".to_owned()),
            ("RUNTIME_IMAGE", "tidemill-substitute-runtime".to_owned()),
            ("MONGO_IMAGE", MONGO_IMAGE.to_owned()),
            ("TIDEMILL_IMAGE", TIDEMILL_IMAGE.to_owned()),
            ("HTTP_PORT", api.port.to_string()),
            ("MQTT_PORT", mqtt_port.to_string()),
        ]);
        ComposeProject {
            name: format!("tidemill-test-{label}-{}", std::process::id()),
            environment,
            override_files: Vec::new(),
            api,
            mqtt_port,
            extra_containers: Vec::new(),
            extra_networks: Vec::new(),
        }
    }

    pub fn try_run_compose(&self, arguments: &[&str]) -> Result<String, String> {
        capture_output(
            Command::new("docker")
                .args([
                    "compose",
                    "--env-file=/dev/null",
                    "--project-name",
                    &self.name,
                    "--file=docker-compose.yml",
                ])
                .args(self.override_files.iter().map(|file| format!("--file={file}")))
                .args(arguments)
                .envs(&self.environment),
        )
    }

    #[track_caller]
    pub fn run_compose(&self, arguments: &[&str]) -> String {
        self.try_run_compose(arguments).unwrap_or_else(|error| panic!("{error}"))
    }

    /// Runs `docker compose up`, and returns once every service is healthy.
    #[track_caller]
    pub fn start_services(&self, flags: &[&str]) {
        self.run_compose(&[&["up", "--wait", "--wait-timeout=120"], flags].concat());
    }

    pub fn list_running_containers(&self) -> Vec<Value> {
        let output = self.run_compose(&["ps", "--format=json"]);
        output.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Returns the service name of each running container, sorted and separated by spaces.
    pub fn format_running_services(&self) -> String {
        let containers = self.list_running_containers();
        let mut service_names: Vec<_> =
            containers.iter().map(|container| container["Service"].as_str().unwrap()).collect();
        service_names.sort_unstable();
        service_names.join(" ")
    }

    /// Subscribes to the live topics with `mosquitto_sub`, and waits until it prints a line that contains `text`.
    #[track_caller]
    pub fn wait_for_live_message(&self, text: &str) {
        let log_directory = TempDir::new().unwrap();
        let arguments = ["-t", "tidemill/live/#", "-v", "-p", &self.mqtt_port.to_string()];
        let subscriber = ChildProcess::spawn(log_directory.path(), "mosquitto_sub", &arguments);
        subscriber.wait_for_line(text);
    }

    /// Creates a network to which no service of the project is attached, and returns its name.
    pub fn create_network(&mut self, label: &str) -> String {
        let network = format!("{}_{label}", self.name);
        run_docker(&["network", "create", &network]).unwrap();
        self.extra_networks.push(network.clone());
        network
    }

    /// Starts a container that the project's services can reach as `hostname`, and returns its name.
    pub fn start_container(&mut self, hostname: &str, arguments: &[&str]) -> String {
        self.start_container_on_network(&format!("{}_default", self.name), hostname, arguments)
    }

    pub fn start_container_on_network(
        &mut self,
        network: &str,
        hostname: &str,
        arguments: &[&str],
    ) -> String {
        let container = format!("{}-extra-{hostname}", self.name);
        self.extra_containers.push(container.clone());
        let command =
            ["run", "--detach", "--name", &container, "--network", network, "--network-alias", hostname];
        run_docker(&[&command, arguments].concat()).unwrap();
        container
    }
}

impl Drop for ComposeProject {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.try_run_compose(&["logs", "--tail=8"]).unwrap_or_default());
        }
        for container in &self.extra_containers {
            let _ = run_docker(&["rm", "--force", "--volumes", container]);
        }
        let _ =
            self.try_run_compose(&["--profile=*", "down", "--volumes", "--remove-orphans", "--timeout=1"]);
        for network in &self.extra_networks {
            let _ = run_docker(&["network", "rm", network]);
        }
    }
}
