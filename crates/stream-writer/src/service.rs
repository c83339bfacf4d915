//! Starts the tasks of the stream-writer.

use tidemill_admin::PolicyFile;
use tidemill_core::Point;
use tidemill_service::{ShutdownStage, Supervisor};

use crate::{maintenance::MaintenanceTask, view_refresh::ViewRefreshTask};

pub struct Settings {
    pub writer: tidemill_writer::Settings,
    /// The series rules of the configuration file, or `None` without one. Every writer follows the
    /// policy in the store, and applies its retention.
    pub policy: Option<PolicyFile>,
}

pub fn start(Settings { writer, policy }: Settings, supervisor: &mut Supervisor) {
    let telemetry = supervisor.telemetry("stream-writer");
    let view_refresh = ViewRefreshTask::new(&writer.store, &telemetry);
    let maintenance = MaintenanceTask::new(&writer.store, policy, &telemetry);
    supervisor.spawn_interruptible(ShutdownStage::Writer, view_refresh.run());
    supervisor.spawn_interruptible(ShutdownStage::Writer, maintenance.run());
    let compactor = writer.store.block_compactor();
    tidemill_writer::start::<Point>(writer, compactor, telemetry, supervisor);
}
