//! Composes services in one process. This wiring is here because no service crate depends on another.

use std::io::{self, Write};

use futures_util::future::BoxFuture;
use tidemill_alerts::AlertSettings;
use tidemill_api::ApiSettings;
use tidemill_broker::{HookMessage, PublishHook};
use tidemill_core::Publisher;
use tidemill_gateway::{DeviceMessage, EmbeddedGateway};
use tidemill_service::{
    HttpConfig, Listener, SecurityContext, Supervisor, address::BrokerUrl, config::ConfigFile,
    flags::HttpArgs,
};
use tidemill_storage::Storage;

use crate::{
    args::{BucketArgs, CompactionArgs, MqttListenArgs, RequestLimitArgs, StorageArgs},
    policy::read_policy,
};

/// Adapts the embedded gateway to the broker's publish hook.
struct GatewayHook(EmbeddedGateway);

impl PublishHook for GatewayHook {
    fn matches_topic(&self, topic: &str, payload: &[u8], publisher: Option<&Publisher>) -> bool {
        self.0.matches_topic(topic, payload, publisher)
    }

    fn persist_messages(&self, messages: Vec<HookMessage>, is_durable: bool) -> BoxFuture<'static, bool> {
        let messages = messages.into_iter().map(
            |HookMessage { topic, payload, publisher, receipt_key, is_duplicate }| DeviceMessage {
                topic,
                payload,
                publisher,
                receipt_key,
                is_duplicate,
            },
        );
        self.0.persist_messages(messages.collect(), is_durable)
    }

    fn release_receipts(&self, receipt_keys: &[u64]) {
        self.0.release_receipts(receipt_keys);
    }
}

/// Starts the broker with an embedded gateway. Returns the broker's URL for the services in this process.
pub fn start_broker(
    listeners: Vec<Listener>,
    security: &SecurityContext,
    config: &ConfigFile,
    supervisor: &mut Supervisor,
) -> anyhow::Result<BrokerUrl> {
    tidemill_broker::start(listeners, security, config, supervisor, |broker_url, supervisor| {
        let settings = tidemill_gateway::Settings::read(config)?;
        Ok(GatewayHook(EmbeddedGateway::start(&settings, security.users.clone(), broker_url, supervisor)?))
    })
}

/// Starts the API with the configured alert rules. Returns the dashboard's URLs, joined for display.
pub async fn start_api(
    storage: Storage,
    broker: BrokerUrl,
    http: HttpConfig,
    limits: &RequestLimitArgs,
    config: &ConfigFile,
    supervisor: &mut Supervisor,
) -> anyhow::Result<String> {
    let limits = limits.resolve(config)?;
    let settings = ApiSettings { store: storage, broker, http, limits, alerts: AlertSettings::read(config)? };
    Ok(tidemill_api::start(settings, supervisor).await?.join(" and "))
}

#[derive(clap::Args)]
pub struct PipelineArgs {
    #[command(flatten)]
    storage: StorageArgs,
    #[command(flatten)]
    mqtt: MqttListenArgs,
    #[command(flatten)]
    http: HttpArgs,
    #[command(flatten)]
    bucket: BucketArgs,
    #[command(flatten)]
    compaction: CompactionArgs,
    #[command(flatten)]
    limits: RequestLimitArgs,
}

/// The running services of `tidemill up` and `tidemill demo`.
pub struct Pipeline {
    pub storage: Storage,
    pub broker_url: BrokerUrl,
    dashboard_urls: String,
    hosts_broker: bool,
}

impl Pipeline {
    /// Starts a gateway, both writers and the API, and a broker unless `external_broker` is set.
    pub async fn start(
        args: PipelineArgs,
        external_broker: Option<BrokerUrl>,
        config: &ConfigFile,
        supervisor: &mut Supervisor,
    ) -> anyhow::Result<Pipeline> {
        let bucket_size = args.bucket.resolve_bucket_size(config)?;
        let policy = read_policy(config)?;
        let storage = args.storage.open_storage(config, supervisor.clock())?;
        let http = args.http.resolve(config)?;

        let hosts_broker = external_broker.is_none();
        let broker_url = match external_broker {
            Some(broker_url) => {
                let settings = tidemill_gateway::Settings::read(config)?;
                tidemill_gateway::start_standalone(&settings, broker_url.clone(), supervisor)?;
                broker_url
            }
            None => {
                let listeners = args.mqtt.bind_listeners(&http.security, config, supervisor)?;
                start_broker(listeners, &http.security, config, supervisor)?
            }
        };
        let dashboard_urls =
            start_api(storage.clone(), broker_url.clone(), http, &args.limits, config, supervisor).await?;

        let writer = tidemill_writer::Settings {
            broker: broker_url.clone(),
            hosts_broker,
            store: storage.clone(),
            compaction_interval: args.compaction.resolve_interval(config),
        };
        let stream_writer = tidemill_stream_writer::Settings { writer: writer.clone(), policy };
        tidemill_stream_writer::start(stream_writer, supervisor);
        tidemill_bucket_writer::start(tidemill_bucket_writer::Settings { writer, bucket_size }, supervisor);
        Ok(Pipeline { storage, broker_url, dashboard_urls, hosts_broker })
    }

    pub fn print_startup_banner(&self) {
        // The services keep running if standard output is closed.
        let _ = writeln!(
            io::stdout(),
            "Dashboard:      {}\nWatch readings: {}\nStop with Ctrl-C.",
            self.dashboard_urls,
            self.format_subscribe_command()
        );
    }

    /// Returns a shell command that prints readings as they arrive.
    fn format_subscribe_command(&self) -> String {
        // Only Tidemill's broker publishes the `tidemill/live` topics.
        if !self.hosts_broker {
            return format!("tidemill tap --broker {}", self.broker_url);
        }
        let address = &self.broker_url.address;
        let mut command = "mosquitto_sub -t 'tidemill/live/#' -v".to_owned();
        if *address != BrokerUrl::default().address {
            command += &format!(" -h {} -p {}", address.unbracketed_host(), address.port);
        }
        command
    }
}
