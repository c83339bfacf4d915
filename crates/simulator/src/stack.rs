//! A simulated Master Brick with its bricklets, and the clients that receive their callbacks.

use std::io::{self, Write};

use tidemill_core::Timestamp;
use tokio::sync::mpsc;

use crate::{
    bricklet::Bricklet,
    packet::{self, ErrorCode, Request, decode_uid},
    scenario::{Frame, Sensor},
};

const BROADCAST_UID: u32 = 0;
const MASTER_UID: &str = "6qzRzc";
const MASTER_DEVICE_IDENTIFIER: u16 = 13;
const MASTER_PORT_COUNT: usize = 4;

const CALLBACK_ENUMERATE: u8 = 253;
const FUNCTION_ENUMERATE: u8 = 254;
const FUNCTION_GET_IDENTITY: u8 = 255;

#[derive(Clone, Copy)]
enum EnumerationType {
    /// The response to an enumeration request.
    Available = 0,
    /// The device has just been powered on.
    Connected = 1,
}

/// The queue of encoded packets for one client.
pub(crate) type ClientSender = mpsc::Sender<Vec<u8>>;

struct Slot {
    numeric_uid: u32,
    bricklet: Bricklet,
    /// True if a client has called a function of the bricklet since the clients were last disconnected.
    has_received_request: bool,
    is_plugged_in: bool,
}

impl Slot {
    fn is_configured(&self) -> bool {
        self.has_received_request && self.bricklet.has_all_callbacks_enabled()
    }
}

pub struct Stack {
    slots: Vec<Slot>,
    clients: Vec<ClientSender>,
    scenario_time: Timestamp,
    /// Receives the line `<uid>,<raw value>` for each callback.
    callback_log: Box<dyn Write + Send>,
}

fn encode_master_identity() -> Vec<u8> {
    packet::encode_identity(MASTER_UID, "0", b'0', MASTER_DEVICE_IDENTIFIER)
}

fn encode_enumeration(numeric_uid: u32, mut identity: Vec<u8>, enumeration_type: EnumerationType) -> Vec<u8> {
    identity.push(enumeration_type as u8);
    packet::encode_callback(numeric_uid, CALLBACK_ENUMERATE, &identity)
}

impl Stack {
    pub(crate) fn new(
        sensors: Vec<Sensor>,
        first_frame: &Frame,
        callback_log: Box<dyn Write + Send>,
    ) -> Stack {
        let slots = sensors.into_iter().zip(&first_frame.values).map(|(sensor, value)| Slot {
            numeric_uid: decode_uid(&sensor.uid),
            bricklet: Bricklet::new(sensor, value.unwrap_or(0)),
            has_received_request: false,
            is_plugged_in: true,
        });
        Stack { slots: slots.collect(), clients: Vec::new(), scenario_time: first_frame.time, callback_log }
    }

    pub(crate) fn add_client(&mut self, client: ClientSender) {
        self.clients.retain(|client| !client.is_closed());
        self.clients.push(client);
    }

    /// True if a client has enabled the callbacks of at least one bricklet.
    pub(crate) fn is_partly_configured(&self) -> bool {
        self.slots.iter().any(Slot::is_configured)
    }

    /// True if a client has called every bricklet, and all their callbacks are enabled.
    pub fn is_fully_configured(&self) -> bool {
        self.slots.iter().all(Slot::is_configured)
    }

    fn encode_identity(&self, slot_index: usize) -> Vec<u8> {
        let sensor = &self.slots[slot_index].bricklet.sensor;
        let position = b'a' + (slot_index % MASTER_PORT_COUNT) as u8;
        packet::encode_identity(&sensor.uid, MASTER_UID, position, sensor.model.identifier())
    }

    fn broadcast_enumeration(&mut self, slot_index: usize, enumeration_type: EnumerationType) {
        let identity = self.encode_identity(slot_index);
        self.broadcast_packet(&encode_enumeration(
            self.slots[slot_index].numeric_uid,
            identity,
            enumeration_type,
        ));
    }

    fn enumerate_devices(&mut self) {
        let master =
            encode_enumeration(decode_uid(MASTER_UID), encode_master_identity(), EnumerationType::Available);
        self.broadcast_packet(&master);
        for slot_index in 0..self.slots.len() {
            if self.slots[slot_index].is_plugged_in {
                self.broadcast_enumeration(slot_index, EnumerationType::Available);
            }
        }
    }

    /// Returns the encoded response, if any. A request to an absent device gets none.
    pub(crate) fn handle_request(&mut self, request: &Request) -> Option<Vec<u8>> {
        if request.uid == BROADCAST_UID && request.function_id == FUNCTION_ENUMERATE {
            self.enumerate_devices();
            return None;
        }
        if request.uid == decode_uid(MASTER_UID) {
            return request.encode_response(match request.function_id {
                FUNCTION_GET_IDENTITY => Ok(encode_master_identity()),
                _ => Err(ErrorCode::FunctionNotSupported),
            });
        }
        let slot_index =
            self.slots.iter().position(|slot| slot.numeric_uid == request.uid && slot.is_plugged_in)?;
        if request.function_id == FUNCTION_GET_IDENTITY {
            return request.encode_response(Ok(self.encode_identity(slot_index)));
        }
        let slot = &mut self.slots[slot_index];
        slot.has_received_request = true;
        request.encode_response(slot.bricklet.call_function(request.function_id, &request.payload))
    }

    /// Sends `packet` to every client, as brickd does with callbacks. A client whose queue is full is disconnected.
    pub fn broadcast_packet(&mut self, packet: &[u8]) {
        self.clients.retain(|client| client.try_send(packet.to_vec()).is_ok());
    }

    /// Fires the callbacks that are due before `frame`, applies its values, and fires the callbacks they trigger.
    pub(crate) fn apply_frame(&mut self, frame: &Frame) -> io::Result<()> {
        self.advance_to(frame.time - 1)?;
        self.scenario_time = self.scenario_time.max(frame.time);
        for (slot, value) in self.slots.iter_mut().zip(&frame.values) {
            if let Some(value) = value {
                slot.bricklet.apply_scenario_value(*value);
            }
        }
        self.advance_to(frame.time)
    }

    /// Fires the callbacks that are due at or before `time`, in time order.
    pub(crate) fn advance_to(&mut self, time: Timestamp) -> io::Result<()> {
        let time = time.max(self.scenario_time);
        self.slots.iter_mut().for_each(|slot| slot.bricklet.finish_start_up(time));
        loop {
            let next_callback = self
                .slots
                .iter_mut()
                .filter(|slot| slot.is_plugged_in)
                .filter_map(|slot| Some((slot.bricklet.next_callback()?, slot)))
                .filter(|((due_time, _), _)| *due_time <= time)
                .min_by_key(|(callback, _)| *callback);
            let Some(((due_time, channel_index), slot)) = next_callback else { break };
            self.scenario_time = self.scenario_time.max(due_time);
            let (function_id, payload) = slot.bricklet.fire_callback(channel_index, self.scenario_time);
            let raw_value = slot.bricklet.channels[channel_index].values[0];
            writeln!(self.callback_log, "{},{raw_value}", slot.bricklet.sensor.uid)?;
            let packet = packet::encode_callback(slot.numeric_uid, function_id, &payload);
            self.broadcast_packet(&packet);
        }
        self.scenario_time = time;
        Ok(())
    }

    pub(crate) fn flush_callback_log(&mut self) -> io::Result<()> {
        self.callback_log.flush()
    }
}

/// Manual control and fault injection for tests. Each method panics if `uid` is not in the stack.
impl Stack {
    fn get_slot_mut(&mut self, uid: &str) -> &mut Slot {
        let slot = self.slots.iter_mut().find(|slot| slot.bricklet.sensor.uid == uid);
        slot.unwrap_or_else(|| panic!("the stack has no bricklet with the UID {uid:?}"))
    }

    /// Sets the raw values of one getter. `channel_index` follows the order of the model's firmware table.
    pub fn set_values(&mut self, uid: &str, channel_index: usize, values: &[i32]) {
        self.get_slot_mut(uid).bricklet.channels[channel_index].values.copy_from_slice(values);
    }

    /// Calls a function as another client of brickd would. Returns the response payload, or `None` for an error.
    pub fn call_function(&mut self, uid: &str, function_id: u8, payload: &[u8]) -> Option<Vec<u8>> {
        self.get_slot_mut(uid).bricklet.call_function(function_id, payload).ok()
    }

    /// Attaches or detaches a bricklet, which resets its configuration. No enumeration callback is sent.
    pub fn set_plugged_in(&mut self, uid: &str, is_plugged_in: bool) {
        let now = self.scenario_time;
        let slot = self.get_slot_mut(uid);
        slot.is_plugged_in = is_plugged_in;
        slot.bricklet.power_on(now);
    }

    /// Resets every bricklet's configuration, and announces it as newly connected.
    pub fn power_cycle(&mut self) {
        for slot_index in 0..self.slots.len() {
            self.slots[slot_index].bricklet.power_on(self.scenario_time);
            self.broadcast_enumeration(slot_index, EnumerationType::Connected);
        }
    }

    pub fn disconnect_clients(&mut self) {
        self.clients.clear();
        self.slots.iter_mut().for_each(|slot| slot.has_received_request = false);
    }
}
