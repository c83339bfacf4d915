//! `tidemill stream-writer` and `tidemill bucket-writer`.

use tidemill_runtime::Clock;
use tidemill_service::{
    Supervisor,
    config::{ConfigFile, ServiceKind},
    flags::{BrokerArgs, HttpArgs},
};

use crate::{
    args::{BucketArgs, CompactionArgs, StorageArgs},
    policy::read_policy,
};

#[derive(clap::Args)]
struct WriterArgs {
    #[command(flatten)]
    storage: StorageArgs,
    #[command(flatten)]
    broker: BrokerArgs,
    #[command(flatten)]
    compaction: CompactionArgs,
    #[command(flatten)]
    http: HttpArgs,
}

impl WriterArgs {
    fn resolve_settings(
        &self,
        config: &ConfigFile,
        clock: Clock,
    ) -> anyhow::Result<tidemill_writer::Settings> {
        Ok(tidemill_writer::Settings {
            broker: self.broker.resolve(config)?,
            hosts_broker: false,
            store: self.storage.open_storage(config, clock)?,
            compaction_interval: self.compaction.resolve_interval(config),
        })
    }
}

#[derive(clap::Args)]
pub struct StreamWriterArgs {
    #[command(flatten)]
    writer: WriterArgs,
}

impl StreamWriterArgs {
    pub async fn start(self, config: &ConfigFile, supervisor: &mut Supervisor) -> anyhow::Result<()> {
        let policy = read_policy(config)?;
        let writer = self.writer.resolve_settings(config, supervisor.clock())?;
        tidemill_stream_writer::start(tidemill_stream_writer::Settings { writer, policy }, supervisor);
        self.writer.http.serve_health(ServiceKind::StreamWriter, config, supervisor).await
    }
}

#[derive(clap::Args)]
pub struct BucketWriterArgs {
    #[command(flatten)]
    writer: WriterArgs,
    #[command(flatten)]
    bucket: BucketArgs,
}

impl BucketWriterArgs {
    pub async fn start(self, config: &ConfigFile, supervisor: &mut Supervisor) -> anyhow::Result<()> {
        let bucket_size = self.bucket.resolve_bucket_size(config)?;
        let writer = self.writer.resolve_settings(config, supervisor.clock())?;
        tidemill_bucket_writer::start(tidemill_bucket_writer::Settings { writer, bucket_size }, supervisor);
        self.writer.http.serve_health(ServiceKind::BucketWriter, config, supervisor).await
    }
}
