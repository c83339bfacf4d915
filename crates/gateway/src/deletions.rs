//! Asks the writers which of the gateway's series were deleted, because the gateway cannot read the store.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use rumqttc::{AsyncClient, QoS};
use tidemill_bus::{ConnectionEvent, MqttConnection};
use tidemill_core::{SeriesKind, Timestamp};
use tidemill_runtime::{Clock, lock_mutex, run_blocking};
use tidemill_service::{Telemetry, address::BrokerUrl};
use tidemill_wire::{
    Message as _, Source, encode_deletion_request,
    proto::{Ack, DeletionList, DeletionRequest},
    topic::{format_ack_topic, format_batch_topic},
};
use tokio::time::{MissedTickBehavior, interval};

use crate::login_recorders::LoginRecorders;

/// A request is simply repeated, so a lost request or response only delays the result.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Makes `recorder` forget the deleted series of `source`, from the time at which it needs that. Never returns.
pub(crate) async fn track_deletions(
    recorder: Arc<Mutex<LoginRecorders>>,
    source: Source,
    broker: BrokerUrl,
    clock: Clock,
) {
    let mut ticks = interval(POLL_INTERVAL);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    while !recorder
        .try_lock()
        .is_ok_and(|recorders| recorders.iter().any(|recorder| recorder.needs_deletions))
    {
        ticks.tick().await;
    }
    // A separate registry keeps this connection's metrics out of `/metrics`.
    let telemetry = Telemetry::new(clock).for_service("gateway");
    let mut connection = MqttConnection::open_subscriber(broker, format_ack_topic(&source), None, &telemetry);
    let request_topic = format_batch_topic(SeriesKind::Stream, &source);
    let mut client: Option<AsyncClient> = None;
    let mut request = DeletionRequest::default();
    loop {
        tokio::select! {
            _ = ticks.tick() => {
                if let Some(client) = &client {
                    let payload = encode_deletion_request(request.clone());
                    let _ = client.try_publish(&request_topic, QoS::AtMostOnce, false, payload);
                }
            }
            event = connection.next_event() => match event {
                ConnectionEvent::Connected(new_client) => client = Some(new_client),
                ConnectionEvent::Disconnected(_) => client = None,
                ConnectionEvent::Message(message) => {
                    let page = Ack::decode(message.payload).ok().and_then(|ack| ack.deletions);
                    if let Some(page) = page.filter(|page| page.after == request.after) {
                        request = build_next_request(&request, &page);
                        let recorder = recorder.clone();
                        run_blocking(move || forget_series(&mut lock_mutex(&recorder), &page)).await;
                    }
                }
            },
        }
    }
}

/// The generation is that of the first page, so a mutation between two pages causes another complete list.
fn build_next_request(request: &DeletionRequest, page: &DeletionList) -> DeletionRequest {
    let last_series = page.series.last().filter(|_| page.has_more);
    DeletionRequest {
        generation: if page.after.is_empty() { page.generation } else { request.generation },
        after: last_series.map(|deleted| deleted.series.clone()).unwrap_or_default(),
    }
}

fn forget_series(recorders: &mut LoginRecorders, page: &DeletionList) {
    for deleted in &page.series {
        for recorder in recorders.iter_mut() {
            recorder.forget_series(&deleted.series, Timestamp::from_millis(deleted.time_ms));
        }
    }
}
