//! `tidemill demo`: all services, with an edge that records a simulated office.

use std::{net::Ipv4Addr, time::Duration};

use anyhow::Context;
use jiff::tz::TimeZone;
use tidemill_bus::{Outbox, Priority};
use tidemill_core::{DAY, DurationMs, MINUTE, Point, Timestamp, VALID_TIME_RANGE};
use tidemill_edge::{
    DEFAULT_OUTBOX_LIMIT, DeviceSettings, Edge, EdgeSettings, LIVENESS_CHECK_INTERVAL, ReadingOrigin,
    Recorder, SiteConfig, bricklets,
};
use tidemill_query::{QueryEngine, QueryError};
use tidemill_runtime::{Clock, run_blocking};
use tidemill_service::{ShutdownStage, Supervisor, config::ConfigFile};
use tidemill_simulator::{BrickletSet, Office, PlaybackOptions, Scenario, run_simulation};
use tokio::{net::TcpListener, time::sleep};

use crate::pipeline::{Pipeline, PipelineArgs};

/// A dedicated site keeps simulated readings apart from real ones in a shared store.
const SITE: &str = "demo";
/// The metric name of each electrode of the touch bricklet.
const ELECTRODE_NAMES: [(&str, &str); 3] =
    [("touch_0", "coffee_machine"), ("touch_1", "fridge"), ("touch_2", "bathroom_door")];
/// The simulated time between outbox commits while history is generated.
const HISTORY_COMMIT_INTERVAL: DurationMs = 15 * MINUTE;
const STORAGE_RETRY_DELAY: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct DemoArgs {
    #[command(flatten)]
    pipeline: PipelineArgs,
}

impl DemoArgs {
    pub async fn start(self, mut config: ConfigFile, supervisor: &mut Supervisor) -> anyhow::Result<()> {
        let data_directory = config.resolve_data_dir_or("tidemill-demo")?;
        config.data_dir = Some(data_directory.clone());
        let pipeline = Pipeline::start(self.pipeline, None, &config, supervisor).await?;
        let brickd_listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let brickd_address = brickd_listener.local_addr()?.to_string().parse().map_err(anyhow::Error::msg)?;

        let clock = supervisor.clock();
        let mut office = Office::new(1, BrickletSet::Original, clock.now() - DAY, TimeZone::system());
        let site_config = build_site_config(&office)?;
        let settings = EdgeSettings {
            brickd_addresses: vec![brickd_address],
            outbox_limit: DEFAULT_OUTBOX_LIMIT,
            site_config: site_config.clone(),
            source_name: Some("simulator".to_owned()),
            flush_interval: Duration::from_secs(1),
            outbox_path: data_directory.join("demo/outbox.sqlite"),
        };
        let edge = Edge::open(settings, pipeline.broker_url.clone(), supervisor)?;

        let outbox = edge.outbox.clone();
        let engine = QueryEngine::new(pipeline.storage.reader(), clock.clone());
        let last_stored_time = find_last_stored_time(&engine).await?;
        let mut office = run_blocking(move || {
            generate_history(&mut office, last_stored_time, site_config, &outbox, &clock).map(|()| office)
        })
        .await?;

        office.schedule_coffee_trip();
        let options = PlaybackOptions { speed: 1.0, ..PlaybackOptions::default() };
        supervisor.spawn(ShutdownStage::Server, |shutdown| {
            run_simulation(office, options, brickd_listener, shutdown)
        });
        edge.start_recording(supervisor)?;
        pipeline.print_startup_banner();
        Ok(())
    }
}

fn build_site_config(office: &Office) -> anyhow::Result<SiteConfig> {
    let devices = office.sensors().into_iter().map(|sensor| {
        let settings = DeviceSettings {
            name: Some(sensor.label.replace(' ', "_")),
            metrics: ELECTRODE_NAMES.map(|(electrode, name)| (electrode.to_owned(), name.to_owned())).into(),
            ..DeviceSettings::default()
        };
        (sensor.uid, settings)
    });
    SiteConfig::new(SITE, devices.collect())
}

/// Returns the time of the last reading of a previous run, or `Timestamp::MIN` if there is none. Retries
/// silently while the store is unavailable, since the services already log that error.
async fn find_last_stored_time(engine: &QueryEngine) -> anyhow::Result<Timestamp> {
    let series = format!("{SITE}/kitchen_door/sound_intensity").parse()?;
    let read_last_point = async || {
        let reader = engine.open_series::<Point>(&series).await?;
        Ok(reader.read_points_before(VALID_TIME_RANGE.to).await?.pop())
    };
    loop {
        match read_last_point().await {
            Err(QueryError::Storage(error)) if error.is_unavailable() => sleep(STORAGE_RETRY_DELAY).await,
            Err(QueryError::SeriesNotFound(_)) => return Ok(Timestamp::MIN),
            result => return Ok(result?.map_or(Timestamp::MIN, |point| point.time)),
        }
    }
}

struct SimulatedDevice {
    uid: String,
    metric_count: usize,
    last_value: Option<i64>,
}

impl SimulatedDevice {
    /// Returns the raw value of each metric. A bricklet with several metrics reports one bit for each.
    fn split_value(&self, value: i64) -> Vec<Option<i64>> {
        if self.metric_count == 1 {
            return vec![Some(value)];
        }
        (0..self.metric_count).map(|bit| Some(value >> bit & 1)).collect()
    }
}

/// Advances `office` to the current time, and passes its readings after `last_stored_time` through an edge's
/// recorder into `outbox`. They are then delivered like any other backlog.
fn generate_history(
    office: &mut Office,
    last_stored_time: Timestamp,
    site_config: SiteConfig,
    outbox: &Outbox,
    clock: &Clock,
) -> anyhow::Result<()> {
    let mut recorder = Recorder::new(site_config, outbox.read_open_events()?);
    let mut devices = Vec::new();
    for sensor in office.sensors() {
        let bricklet = bricklets::find_by_identifier(sensor.model.identifier()).with_context(|| {
            format!("the edge does not support the simulated bricklet {:?}", sensor.model)
        })?;
        recorder.register_device(&sensor.uid, bricklet);
        devices.push(SimulatedDevice {
            uid: sensor.uid,
            metric_count: bricklet.metrics.len(),
            last_value: None,
        });
    }

    let mut next_liveness_check = Timestamp::MIN;
    let mut next_commit = office.next_frame_time() + HISTORY_COMMIT_INTERVAL;
    let mut end_time = clock.now();
    while office.next_frame_time() < end_time
        && let Some(frame) = office.next()
    {
        // An edge receives a callback for each change, and polls every value at each liveness check.
        let is_liveness_check = frame.time >= next_liveness_check;
        if is_liveness_check {
            next_liveness_check = frame.time + LIVENESS_CHECK_INTERVAL.as_millis() as DurationMs;
        }
        if frame.time > last_stored_time {
            for (device, value) in devices.iter_mut().zip(frame.values) {
                let value = value.map(i64::from);
                let has_changed = std::mem::replace(&mut device.last_value, value) != value;
                if let Some(value) = value.filter(|_| has_changed || is_liveness_check) {
                    let origin = if has_changed { ReadingOrigin::Callback } else { ReadingOrigin::Getter };
                    recorder.record_values(&device.uid, frame.time, 0, &device.split_value(value), origin);
                }
            }
        }
        if frame.time >= next_commit {
            outbox.commit(&recorder.take_readings(frame.time), clock.now(), Priority::Backlog)?;
            next_commit = frame.time + HISTORY_COMMIT_INTERVAL;
            end_time = clock.now();
        }
    }
    Ok(outbox.commit(&recorder.take_readings(end_time), clock.now(), Priority::Backlog)?)
}
