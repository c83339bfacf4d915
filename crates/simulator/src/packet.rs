//! Tinkerforge's wire format: an eight-byte little-endian header, followed by a payload.

pub(crate) const HEADER_BYTES: usize = 8;

const BASE58_ALPHABET: &[u8; 58] = b"123456789abcdefghijkmnopqrstuvwxyzABCDEFGHJKLMNPQRSTUVWXYZ";
const RESPONSE_EXPECTED_BIT: u8 = 0x08;
/// The position of the error code in the header's flags byte.
const ERROR_CODE_SHIFT: u8 = 6;
const HARDWARE_VERSION: [u8; 3] = [1, 1, 0];
const FIRMWARE_VERSION: [u8; 3] = [2, 0, 4];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ErrorCode {
    InvalidParameter = 1,
    FunctionNotSupported = 2,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Request {
    pub uid: u32,
    pub function_id: u8,
    /// The sequence number and the "response expected" bit, which the response repeats.
    options: u8,
    pub payload: Vec<u8>,
}

impl Request {
    /// Returns a request with a zeroed payload of the declared length, or `None` if the declared packet length is
    /// shorter than the header.
    pub fn from_header(header: [u8; HEADER_BYTES]) -> Option<Request> {
        let [uid_bytes @ .., packet_length, function_id, options, _flags] = header;
        let payload = vec![0; usize::from(packet_length).checked_sub(HEADER_BYTES)?];
        Some(Request { uid: u32::from_le_bytes(uid_bytes), function_id, options, payload })
    }

    /// Returns `None` if the client expects no response.
    pub fn encode_response(&self, result: Result<Vec<u8>, ErrorCode>) -> Option<Vec<u8>> {
        let (payload, flags) = match result {
            Ok(payload) => (payload, 0),
            Err(error_code) => (Vec::new(), (error_code as u8) << ERROR_CODE_SHIFT),
        };
        (self.options & RESPONSE_EXPECTED_BIT != 0)
            .then(|| encode_packet(self.uid, self.function_id, self.options, flags, &payload))
    }
}

pub(crate) fn encode_callback(uid: u32, function_id: u8, payload: &[u8]) -> Vec<u8> {
    encode_packet(uid, function_id, RESPONSE_EXPECTED_BIT, 0, payload)
}

fn encode_packet(uid: u32, function_id: u8, options: u8, flags: u8, payload: &[u8]) -> Vec<u8> {
    let packet_length = (HEADER_BYTES + payload.len()) as u8;
    [&uid.to_le_bytes()[..], &[packet_length, function_id, options, flags], payload].concat()
}

/// Returns the numeric form of `uid`. Panics unless `uid` is Base58.
pub(crate) fn decode_uid(uid: &str) -> u32 {
    uid.bytes().fold(0, |number, character| {
        let digit =
            BASE58_ALPHABET.iter().position(|digit| *digit == character).expect("simulated UIDs are Base58");
        number * 58 + digit as u32
    })
}

/// Returns `prefix` followed by `index` as one or two Base58 digits.
pub(crate) fn format_uid(prefix: &str, index: usize) -> String {
    let digits = [index / 58, index % 58].map(|digit| char::from(BASE58_ALPHABET[digit]));
    prefix.chars().chain(digits.into_iter().skip(usize::from(index < 58))).collect()
}

/// Returns the payload of a `get_identity` response. `position` is the device's port on its parent.
pub(crate) fn encode_identity(uid: &str, parent_uid: &str, position: u8, device_identifier: u16) -> Vec<u8> {
    let pad_uid = |uid: &str| format!("{uid:\0<8}").into_bytes();
    [
        &pad_uid(uid)[..],
        &pad_uid(parent_uid),
        &[position],
        &HARDWARE_VERSION,
        &FIRMWARE_VERSION,
        &device_identifier.to_le_bytes(),
    ]
    .concat()
}
