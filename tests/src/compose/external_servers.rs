//! The step that tests `deploy/compose/own-mongodb.yml` and `deploy/compose/own-broker.yml`.

use std::{fs, path::Path};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::project::{ComposeProject, MONGO_IMAGE, SOUND_SERIES, inspect_object, run_docker};
use crate::wait_until_ok;

/// The services resolve MongoDB through a DNS SRV record, and their MongoDB user has only the role `readWrite`.
pub fn check_external_servers() {
    // Declared before `project`, whose removal reads the override file in this directory.
    let override_directory = TempDir::new().unwrap();
    let mut project = ComposeProject::new("own");
    project.override_files =
        ["own-mongodb", "own-broker"].map(|name| format!("deploy/compose/{name}.yml")).into();
    project.environment.extend([
        ("TIDEMILL_STORE", "mongodb+srv://me:p%40ss@db.example.test/plant?tls=false".to_owned()),
        ("TIDEMILL_BROKER", "mqtt://me:secret@mosquitto:1883".to_owned()),
    ]);
    // Creates the project's network, which the external servers join.
    project.run_compose(&["up", "--no-start"]);
    let mongo_container = start_mongod(&mut project);
    start_mosquitto(&mut project);
    start_dns_server(&mut project, override_directory.path());

    project.start_services(&[]);
    assert_eq!(project.format_running_services(), "api bucket-writer edge gateway simulator stream-writer");
    project.api.wait_for_samples(SOUND_SERIES, 10);
    let response =
        run_mongosh(&mongo_container, "mongodb://me:p%40ss@localhost/plant", json!({ "count": "series" }))
            .unwrap();
    assert!(response.contains("\"n\": 20"), "expected 20 series in: {response}");
}

/// Starts a `mongod` that requires authentication, creates its users, and returns the container's name.
fn start_mongod(project: &mut ComposeProject) -> String {
    let container =
        project.start_container("one.db.example.test", &[MONGO_IMAGE, "mongod", "--auth", "--bind_ip_all"]);
    wait_until_ok(|| {
        let create_root = json!({ "createUser": "root", "pwd": "root", "roles": ["root"] });
        run_mongosh(&container, "mongodb://localhost/admin", create_root)
    });
    let create_user = json!({ "createUser": "me", "pwd": "p@ss", "roles": ["readWrite"] });
    run_mongosh(&container, "mongodb://root:root@localhost/plant?authSource=admin", create_user).unwrap();
    container
}

fn start_mosquitto(project: &mut ComposeProject) {
    let script = "mosquitto_passwd -c -b /tmp/users me secret; \
        printf 'listener 1883\\npassword_file /tmp/users\\n' >/tmp/conf; \
        mosquitto -c /tmp/conf";
    project.start_container("mosquitto", &[MONGO_IMAGE, "sh", "-c", script]);
}

/// Starts a DNS server with MongoDB's SRV record, and adds an override file that makes the services use it.
fn start_dns_server(project: &mut ComposeProject, override_directory: &Path) {
    let srv_flag = "--srv-host=_mongodb._tcp.db.example.test,one.db.example.test,27017";
    let container = project.start_container(
        "dns",
        &[MONGO_IMAGE, "dnsmasq", "--no-daemon", "--no-resolv", srv_flag, "--local=/example.test/"],
    );
    let dns_ip =
        inspect_object("container", &container, "{{range .NetworkSettings.Networks}}{{.IPAddress}}{{end}}");
    let dns_setting = json!({ "dns": [dns_ip] });
    let services = json!({ "api": dns_setting, "stream-writer": dns_setting, "bucket-writer": dns_setting });
    let override_path = override_directory.join("dns.yml");
    fs::write(&override_path, json!({ "services": services }).to_string()).unwrap();
    project.override_files.push(override_path.display().to_string());
}

fn run_mongosh(container: &str, uri: &str, command: Value) -> Result<String, String> {
    run_docker(&["exec", container, "mongosh", uri, &command.to_string()])
}
