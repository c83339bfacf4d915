//! The step that tests `deploy/compose/lan.yml`.

use std::fs;

use tempfile::TempDir;

use super::project::{ComposeProject, TIDEMILL_IMAGE, inspect_object, run_docker};
use crate::allocate_port;

/// The LAN is a Docker network that the test creates. The server's address is the gateway of that network.
pub fn check_lan_access(project: &mut ComposeProject) {
    let lan_network = project.create_network("lan");
    let server_ip = inspect_object("network", &lan_network, "{{(index .IPAM.Config 0).Gateway}}");
    let mqtts_port = allocate_port();
    let https_port = allocate_port();
    let mqtts_address = format!("{server_ip}:{mqtts_port}");
    let https_address = format!("{server_ip}:{https_port}");

    let run_tidemill =
        |arguments: &[&str]| project.run_compose(&[&["run", "--rm", "-T", "tidemill"], arguments].concat());
    run_tidemill(&["certs", "--host", &server_ip]);
    let password =
        run_tidemill(&["user", "add", "ada", "--role", "admin"]).lines().last().unwrap().to_owned();
    let edge_config =
        run_tidemill(&["edge", "enroll", "pi", "--host", &mqtts_address, "--site=lab", "--output=-"]);
    let config_directory = TempDir::new().unwrap();
    fs::write(config_directory.path().join("pi.toml"), edge_config).unwrap();
    project.override_files.push("deploy/compose/lan.yml".to_owned());
    project.environment.extend([
        ("LAN_ADDRESS", server_ip.clone()),
        ("MQTTS_PORT", mqtts_port.to_string()),
        ("HTTPS_PORT", https_port.to_string()),
    ]);
    project.start_services(&[]);

    let volume_flag = format!("--volume={}/pi.toml:/pi.toml:ro", config_directory.path().display());
    let simulator_arguments = [TIDEMILL_IMAGE, "sim", "office", "--listen=0.0.0.0:4223"];
    project.start_container_on_network(&lan_network, "brickd", &simulator_arguments);
    let edge_arguments = [&volume_flag, TIDEMILL_IMAGE, "edge", "--config=/pi.toml", "--brickd=brickd"];
    project.start_container_on_network(&lan_network, "remote", &edge_arguments);
    project.api.with_login("ada", &password).wait_for_samples("lab/Snd/sound_intensity", 10);
    project.wait_for_live_message("tidemill/live/lab/Snd/sound_intensity");

    let run_from_lan = |subcommand: &str, flag: &str| {
        run_docker(&[
            "run",
            "--rm",
            "--network",
            &lan_network,
            &volume_flag,
            TIDEMILL_IMAGE,
            "--config=/pi.toml",
            subcommand,
            flag,
        ])
    };
    let status_output =
        run_from_lan("status", &format!("--api=https://ada:{password}@{https_address}")).unwrap();
    assert!(status_output.contains("lab/pi"), "tidemill status does not list lab/pi: {status_output}");
    for (subcommand, flag, expected_error) in [
        ("status", format!("--api=https://{https_address}"), "401"),
        ("tap", format!("--broker=mqtts://{mqtts_address}"), "it needs a login"),
        ("tap", format!("--broker=mqtt://{server_ip}:{}", project.mqtt_port), "Connection refused"),
    ] {
        let error = run_from_lan(subcommand, &flag).unwrap_err();
        assert!(error.contains(expected_error), "expected {expected_error:?} in: {error}");
    }
}
