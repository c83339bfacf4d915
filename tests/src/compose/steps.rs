//! The steps that use `docker-compose.yml` without an override file.

use std::{fs, os::unix::fs::PermissionsExt, thread, time::Duration};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tempfile::TempDir;
use tidemill_service::CancellationToken;

use super::project::{ComposeProject, SOUND_SERIES, TIDEMILL_IMAGE, inspect_object};
use crate::{
    TestProducer,
    faults::{CommitId, Workload, verify_all_series},
    now, wait_until,
};

const DEFAULT_SERVICES: &str = "api broker bucket-writer edge mongo simulator stream-writer";

pub fn check_first_start(project: &mut ComposeProject) {
    project.start_services(&["--build"]);
    assert_eq!(project.format_running_services(), DEFAULT_SERVICES);
    project.api.wait_for_samples(SOUND_SERIES, 10);
    wait_until("simulated/hallway/motion has an event", || {
        project.api.get_events("simulated/hallway/motion").is_ok_and(|events| !events.start.is_empty())
    });
    let (_, dashboard_html) = project.api.request("/", &[]).unwrap();
    assert!(dashboard_html.contains("<title>Tidemill</title>"));
    project.wait_for_live_message(&format!("tidemill/live/{SOUND_SERIES} {{\"time\":"));
    wait_until("tidemill status lists the edge", || {
        project.run_compose(&["run", "--rm", "tidemill", "status"]).contains("simulated/edge-")
    });

    let containers = project.list_running_containers();
    let ports = containers.iter().flat_map(|container| container["Publishers"].as_array()).flatten();
    let published_addresses: Vec<_> =
        ports.filter(|port| port["PublishedPort"] != 0).map(|port| &port["URL"]).collect();
    assert_eq!(published_addresses, ["127.0.0.1", "127.0.0.1"]);
    assert!(containers.iter().all(|container| container["Health"] == "healthy"));
    assert_eq!(inspect_object("image", TIDEMILL_IMAGE, "{{.Config.User}}"), "65532:65532");
}

pub fn check_mongodb_authentication(project: &mut ComposeProject) {
    assert_eq!(run_mongosh(project, json!({ "count": "series" }))["n"], 20);
    let connection_status = run_mongosh(project, json!({ "connectionStatus": 1 }));
    assert_eq!(
        connection_status["authInfo"]["authenticatedUserRoles"],
        json!([{ "role": "readWrite", "db": "tidemill" }])
    );
    let unauthenticated_result = project.try_run_compose(&[
        "exec",
        "mongo",
        "mongosh",
        "mongodb://127.0.0.1/tidemill",
        r#"{"count":"series"}"#,
    ]);
    assert!(unauthenticated_result.is_err_and(|error| error.contains("requires authentication")));
}

pub fn check_writer_scaling(project: &mut ComposeProject) {
    const MAX_COMMIT_COUNT: u64 = 3000;

    let outbox_directory = TempDir::new().unwrap();
    let producer = TestProducer::start(outbox_directory.path(), "load", project.mqtt_port);
    let workload = Workload { seed: 1, readings_per_commit: 2 };
    let load_shutdown = CancellationToken::new();
    let commit_count = thread::scope(|scope| {
        let shutdown_guard = load_shutdown.clone().drop_guard();
        let load_thread = scope.spawn(|| {
            let mut sequence = 0;
            while sequence < MAX_COMMIT_COUNT && !load_shutdown.is_cancelled() {
                producer.commit(&workload.build_readings(CommitId { source_index: 0, sequence }));
                sequence += 1;
                thread::sleep(Duration::from_millis(100));
            }
            sequence
        });
        project.start_services(&["--scale=stream-writer=4", "--scale=bucket-writer=2"]);
        let mut writers = project.list_running_containers();
        writers.retain(|container| container["Service"].as_str().unwrap().ends_with("-writer"));
        assert_eq!(writers.len(), 6);
        for writer in writers {
            wait_for_acknowledged_batch(project, writer["Name"].as_str().unwrap());
        }
        project.start_services(&["--scale=stream-writer=1", "--scale=bucket-writer=1"]);
        drop(shutdown_guard);
        load_thread.join().unwrap()
    });
    assert_eq!(project.format_running_services(), DEFAULT_SERVICES);
    producer.wait_until_acknowledged();
    verify_all_series(&project.api, workload, &[commit_count]);
}

/// A writer's HTTP port is not published, so the metrics are requested from the `mongo` container, which has bash.
fn wait_for_acknowledged_batch(project: &ComposeProject, writer_container: &str) {
    let metrics_script = "exec 3<>/dev/tcp/$0/8080; printf 'GET /metrics HTTP/1.0\\r\\n\\r\\n' >&3; cat <&3";
    wait_until(&format!("{writer_container} has acknowledged a batch"), || {
        let metrics = project.run_compose(&["exec", "mongo", "bash", "-c", metrics_script, writer_container]);
        metrics.contains("acknowledged_batches_total ") && !metrics.contains("acknowledged_batches_total 0\n")
    });
}

pub fn check_views_and_backup(project: &mut ComposeProject) {
    project.environment.insert("HOTEL_ROOMS", "60".to_owned());
    project.run_compose(&["--profile", "hotel", "up", "-d", "hotel"]);
    for (collection, key_pattern) in
        [("hours", "^simulated/"), ("bins", "^simulated/"), ("bins", "^hotel/"), ("fleet", "^hotel/")]
    {
        wait_until(&format!("{collection} has a document that matches {key_pattern}"), || {
            count_documents(project, collection, key_pattern) > 0
        });
    }
    project.run_compose(&["rm", "--stop", "--force", "hotel"]);

    let backup_directory = TempDir::new().unwrap();
    fs::set_permissions(backup_directory.path(), fs::Permissions::from_mode(0o777)).unwrap();
    let volume_flag = format!("--volume={}:/backups", backup_directory.path().display());
    let output = project.run_compose(&["run", "--rm", &volume_flag, "tidemill", "backup", "/backups/today"]);
    assert!(output.contains("Copied and verified"), "unexpected output of tidemill backup: {output}");
}

pub fn check_restarts(project: &mut ComposeProject) {
    let initial_samples = project.api.get_samples(SOUND_SERIES).unwrap();
    let broker_container = project.run_compose(&["ps", "--quiet", "broker"]);
    let inspect_broker =
        |template| inspect_object("container", broker_container.trim(), template).parse::<i32>().unwrap();
    // Docker treats `docker kill` as a manual stop, after which it does not apply the restart policy.
    kill_process(Pid::from_raw(inspect_broker("{{.State.Pid}}")).unwrap(), Signal::KILL).unwrap();
    wait_until("Docker has restarted the broker", || inspect_broker("{{.RestartCount}}") == 1);

    project.run_compose(&["down"]);
    project.start_services(&[]);
    let restarted_at = now();
    wait_until("a sample from after the restart is stored", || {
        project.api.get_samples(SOUND_SERIES).is_ok_and(|samples| samples.time.last() > Some(&restarted_at))
    });
    assert!(project.api.get_samples(SOUND_SERIES).unwrap().time.starts_with(&initial_samples.time));
}

pub fn check_external_brickd(project: &mut ComposeProject) {
    const BRICKD_SERIES: &str = "office/Snd2/sound_level";

    project.start_container(
        "pi",
        &[TIDEMILL_IMAGE, "sim", "office", "--listen=0.0.0.0:4223", "--bricklets=successors"],
    );
    project.environment.insert("TIDEMILL_BRICKD", "pi:4223".to_owned());
    project.start_services(&[]);
    assert_eq!(project.format_running_services(), DEFAULT_SERVICES.replace(" simulator", ""));
    project.api.wait_for_samples(BRICKD_SERIES, 10);

    project.run_compose(&["run", "--rm", "tidemill", "delete", "simulated", "--yes"]);
    assert_eq!(project.api.query_json("series?match=simulated"), json!([]));
    for collection in ["blocks", "buckets", "hours", "bins"] {
        wait_until(&format!("the deleted site is purged from {collection}"), || {
            count_documents(project, collection, "^simulated/") == 0
        });
    }
    assert!(project.api.get_samples(BRICKD_SERIES).is_ok());
}

fn run_mongosh(project: &ComposeProject, command: Value) -> Value {
    serde_json::from_str(&project.run_compose(&["run", "--rm", "mongosh", &command.to_string()])).unwrap()
}

/// Counts the documents whose `_id` matches the regular expression `key_pattern`.
fn count_documents(project: &ComposeProject, collection: &str, key_pattern: &str) -> i64 {
    let command = json!({ "count": collection, "query": { "_id": { "$regex": key_pattern } } });
    run_mongosh(project, command)["n"].as_i64().unwrap()
}
