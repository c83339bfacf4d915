//! Tests the Docker Compose deployment by following the documented procedures. `tests/compose` builds the
//! substitute images and runs it.

mod external_servers;
mod lan;
mod project;
mod steps;

use project::ComposeProject;

type Step = fn(&mut ComposeProject);

/// The steps share one project, and each depends on the state that the previous ones leave.
const STEPS: [(&str, Step); 8] = [
    ("a fresh clone starts and stores readings", steps::check_first_start),
    (
        "MongoDB requires a password, and the mongosh service authenticates",
        steps::check_mongodb_authentication,
    ),
    ("writers scale up and down under load", steps::check_writer_scaling),
    (
        "the hotel profile starts, views are materialized, and a backup succeeds",
        steps::check_views_and_backup,
    ),
    ("a broker crash and a full restart preserve the data", steps::check_restarts),
    ("TIDEMILL_BRICKD replaces the simulator, whose site can be deleted", steps::check_external_brickd),
    ("an enrolled edge on another network publishes over TLS", lan::check_lan_access),
    ("an external MongoDB and broker replace the bundled ones", |_| {
        external_servers::check_external_servers()
    }),
];

pub fn run() {
    let mut project = ComposeProject::new("default");
    for (description, run_step) in STEPS {
        run_step(&mut project);
        println!("compose: {description} ... ok");
    }
    println!("{} passed, 0 failed", STEPS.len());
}
