//! Merges one getter of a bricklet and its callback into a single ordered sequence of readings, without blocking.
//!
//! The `tinkerforge` crate delivers each callback type and each response through a separate queue, which loses
//! their relative order. A [`Channel`] reconstructs it.

use std::{
    iter::from_fn,
    time::{Duration, Instant},
};

use tinkerforge::{
    byte_converter::FromByteSlice,
    converting_callback_receiver::{CallbackTryRecvError, ConvertingCallbackReceiver as CallbackReceiver},
    converting_receiver::{BrickletTryRecvError, ConvertingReceiver as ResponseReceiver},
};

const RESPONSE_TIMEOUT: Duration = Duration::from_millis(2500);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ReadingOrigin {
    /// The bricklet reported a change.
    Callback,
    /// The edge requested the value.
    Getter,
}

/// An error after which the bricklet is considered offline.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ChannelError {
    #[error("no response within {RESPONSE_TIMEOUT:?}")]
    Timeout,
    #[error("cannot read the value: {0}")]
    Read(BrickletTryRecvError),
    #[error("cannot configure the callback: {0}")]
    Configure(BrickletTryRecvError),
}

/// One unscaled integer for each metric of a channel.
pub(crate) type RawValues = Vec<i64>;

/// Polls for one response without blocking.
pub(crate) type PendingResponse<T> = Box<dyn Fn() -> Result<T, BrickletTryRecvError>>;
/// Takes the channel's latest values, and returns the callbacks that arrived since the previous call.
type DrainCallbacks = Box<dyn FnMut(Option<&RawValues>) -> Vec<RawValues>>;
/// Takes a callback period in milliseconds, and sends the requests that read the old period and set the new one.
type ConfigureCallback = Box<dyn Fn(u32) -> PendingConfiguration>;

struct PendingConfiguration {
    requested_period_ms: u32,
    poll_previous_period: PendingResponse<u32>,
    /// `QueueEmpty` until the response has arrived.
    previous_period_ms: Result<u32, BrickletTryRecvError>,
    setter_response: ResponseReceiver<()>,
}

impl PendingConfiguration {
    fn is_previous_period_pending(&self) -> bool {
        matches!(self.previous_period_ms, Err(BrickletTryRecvError::QueueEmpty))
    }
}

struct PendingRequest {
    values: PendingResponse<RawValues>,
    sent_at: Instant,
    configuration: Option<PendingConfiguration>,
    /// True if a callback arrived after the request was sent. It may be newer than the response, which is then
    /// discarded.
    is_superseded: bool,
}

pub(crate) struct Channel {
    call_getter: Box<dyn Fn() -> PendingResponse<RawValues>>,
    drain_callbacks: DrainCallbacks,
    configure_callback: Option<ConfigureCallback>,
    pending_request: Option<PendingRequest>,
    pub latest_values: Option<RawValues>,
    /// When the bricklet last confirmed the callback's configuration.
    configured_at: Option<Instant>,
}

#[derive(Default)]
pub(crate) struct PollResult {
    /// The new readings, oldest first.
    pub readings: Vec<(RawValues, ReadingOrigin)>,
    /// Set if the callback was found disabled or slower than requested: the last time it was known to be configured.
    pub missed_callbacks_since: Option<Instant>,
    /// True if the callback was found disabled, as it is after a power-up. No later reading has been returned yet.
    pub was_callback_disabled: bool,
}

pub(crate) fn map_response<T: FromByteSlice + 'static, U: 'static>(
    receiver: ResponseReceiver<T>,
    convert: fn(T) -> U,
) -> PendingResponse<U> {
    Box::new(move || receiver.try_recv().map(convert))
}

/// Yields the queued callbacks. It skips malformed packets, at which the crate's own iterator would stop.
fn drain_queue<T: FromByteSlice>(receiver: &CallbackReceiver<T>) -> impl Iterator<Item = T> {
    from_fn(|| match receiver.try_recv() {
        Err(CallbackTryRecvError::MalformedPacket) => Some(None),
        result => result.ok().map(Some),
    })
    .flatten()
}

impl Channel {
    /// Creates a channel without a callback. `convert` extracts the values from a response to `getter`.
    pub fn from_getter<T: FromByteSlice + 'static>(
        getter: impl Fn() -> ResponseReceiver<T> + 'static,
        convert: fn(T) -> RawValues,
    ) -> Channel {
        Channel {
            call_getter: Box::new(move || map_response(getter(), convert)),
            drain_callbacks: Box::new(|_| Vec::new()),
            configure_callback: None,
            pending_request: None,
            latest_values: None,
            configured_at: None,
        }
    }

    /// Adds a callback. `convert` returns `None` for a callback that belongs to another channel.
    pub fn with_callback<T: FromByteSlice + 'static>(
        self,
        receiver: CallbackReceiver<T>,
        convert: impl Fn(T) -> Option<RawValues> + 'static,
    ) -> Channel {
        let drain_callbacks: DrainCallbacks =
            Box::new(move |_| drain_queue(&receiver).filter_map(&convert).collect());
        Channel { drain_callbacks, ..self }
    }

    /// Adds two callbacks without a payload, which signal the transitions of a boolean state.
    pub fn with_transition_callbacks(
        self,
        on_receiver: CallbackReceiver<()>,
        off_receiver: CallbackReceiver<()>,
    ) -> Channel {
        let mut sequencer = TransitionSequencer::default();
        let drain_callbacks = move |latest_values: Option<&RawValues>| {
            sequencer.is_on = latest_values.map(|values| values[0] != 0);
            let states = sequencer
                .order_transitions(drain_queue(&on_receiver).count(), drain_queue(&off_receiver).count());
            states.into_iter().map(|is_on| vec![is_on.into()]).collect()
        };
        Channel { drain_callbacks: Box::new(drain_callbacks), ..self }
    }

    /// Makes the callback configurable. `get_and_set` takes a period in milliseconds, requests the current
    /// configuration, and then sets the new one. `extract_period` must return 0 for a configuration that suppresses
    /// changes, such as a threshold.
    pub fn with_configuration<T: FromByteSlice + 'static>(
        self,
        get_and_set: impl Fn(u32) -> (ResponseReceiver<T>, ResponseReceiver<()>) + 'static,
        extract_period: fn(T) -> u32,
    ) -> Channel {
        let configure_callback = move |requested_period_ms| {
            let (getter_response, setter_response) = get_and_set(requested_period_ms);
            PendingConfiguration {
                requested_period_ms,
                poll_previous_period: map_response(getter_response, extract_period),
                previous_period_ms: Err(BrickletTryRecvError::QueueEmpty),
                setter_response,
            }
        };
        Channel { configure_callback: Some(Box::new(configure_callback)), ..self }
    }

    /// Requests the current values, since a callback fires only on a change. With `period_ms`, it first configures
    /// the callback. It does nothing while a request is pending.
    pub fn send_request(&mut self, period_ms: Option<u32>) {
        if self.pending_request.is_some() {
            return;
        }
        // Sent before the getter, so that these responses have arrived by the time the getter's has.
        let configuration = period_ms
            .zip(self.configure_callback.as_ref())
            .map(|(period_ms, configure)| configure(period_ms));
        self.pending_request = Some(PendingRequest {
            configuration,
            values: (self.call_getter)(),
            sent_at: Instant::now(),
            is_superseded: false,
        });
    }

    pub fn has_pending_request(&self) -> bool {
        self.pending_request.is_some()
    }

    pub fn is_configurable(&self) -> bool {
        self.configure_callback.is_some()
    }

    /// Returns true while the pending request may still find the callback disabled.
    pub fn is_checking_configuration(&self) -> bool {
        let configuration = self.pending_request.as_ref().and_then(|request| request.configuration.as_ref());
        configuration.is_some_and(PendingConfiguration::is_previous_period_pending)
    }

    /// Returns the response to the pending request, if there is a request and its response has arrived.
    fn poll_response(&self) -> Result<Option<RawValues>, ChannelError> {
        let Some(request) = &self.pending_request else { return Ok(None) };
        match (request.values)() {
            Ok(values) => Ok(Some(values)),
            Err(BrickletTryRecvError::QueueEmpty) if request.sent_at.elapsed() < RESPONSE_TIMEOUT => Ok(None),
            Err(BrickletTryRecvError::QueueEmpty) => Err(ChannelError::Timeout),
            Err(error) => Err(ChannelError::Read(error)),
        }
    }

    pub fn poll(&mut self) -> Result<PollResult, ChannelError> {
        // The response is polled first, so that every callback that preceded it is already in its queue.
        let response = self.poll_response()?;
        let mut result = PollResult::default();
        let callbacks = (self.drain_callbacks)(self.latest_values.as_ref());
        result.readings.extend(callbacks.into_iter().map(|values| (values, ReadingOrigin::Callback)));
        if let Some(request) = &mut self.pending_request {
            request.is_superseded |= !result.readings.is_empty();
            // Polled after the callbacks, so that this is known by the first one that the new configuration causes.
            if let Some(configuration) = &mut request.configuration
                && configuration.is_previous_period_pending()
            {
                configuration.previous_period_ms = (configuration.poll_previous_period)();
                result.was_callback_disabled = matches!(configuration.previous_period_ms, Ok(0));
            }
        }
        if let Some(values) = response
            && let Some(request) = self.pending_request.take()
        {
            if let Some(configuration) = request.configuration {
                let previous_period_ms = configuration
                    .setter_response
                    .try_recv()
                    .and(configuration.previous_period_ms)
                    .map_err(ChannelError::Configure)?;
                let was_configured = (1..=configuration.requested_period_ms).contains(&previous_period_ms);
                result.missed_callbacks_since =
                    self.configured_at.replace(Instant::now()).filter(|_| !was_configured);
            }
            if !request.is_superseded {
                result.readings.push((values, ReadingOrigin::Getter));
            }
        }
        if let Some((values, _)) = result.readings.last() {
            self.latest_values.get_or_insert_default().clone_from(values);
        }
        Ok(result)
    }
}

/// Interleaves "on" and "off" callbacks, which arrive in separate queues, by alternating from the known state.
#[derive(Default)]
struct TransitionSequencer {
    is_on: Option<bool>,
    /// The number of transitions, as `[off, on]`, whose preceding opposite transition has not been dequeued yet.
    /// They are kept for one more poll.
    deferred_counts: [usize; 2],
}

impl TransitionSequencer {
    /// Takes the number of new callbacks of each type, and returns the successive states.
    fn order_transitions(&mut self, on_count: usize, off_count: usize) -> Vec<bool> {
        let mut remaining_counts = [self.deferred_counts[0] + off_count, self.deferred_counts[1] + on_count];
        let mut states = Vec::new();
        let mut next_state = self.is_on.map_or(on_count >= off_count, |is_on| !is_on);
        while remaining_counts[usize::from(next_state)] > 0 {
            remaining_counts[usize::from(next_state)] -= 1;
            states.push(next_state);
            self.is_on = Some(next_state);
            next_state = !next_state;
        }
        self.deferred_counts = [remaining_counts[0].min(off_count), remaining_counts[1].min(on_count)];
        states
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_sequencer(is_on: bool) -> TransitionSequencer {
        TransitionSequencer { is_on: Some(is_on), ..TransitionSequencer::default() }
    }

    #[test]
    fn transitions_in_one_poll_alternate_from_the_known_state() {
        assert_eq!(create_sequencer(false).order_transitions(2, 2), [true, false, true, false]);
        assert_eq!(create_sequencer(true).order_transitions(1, 1), [false, true]);
    }

    #[test]
    fn out_of_order_transition_is_deferred_for_exactly_one_poll() {
        let mut sequencer = create_sequencer(false);
        assert!(sequencer.order_transitions(0, 1).is_empty());
        assert_eq!(sequencer.order_transitions(1, 0), [true, false]);

        assert!(sequencer.order_transitions(0, 1).is_empty());
        assert!(sequencer.order_transitions(0, 0).is_empty());
        assert_eq!(sequencer.order_transitions(1, 0), [true]);
    }
}
