//! `hours`: one document per series and hour, with slots nested by minute, second and tenth of a second.

use bson::{RawBsonRef, RawDocumentBuf, cstr, raw::CStr};
use tidemill_core::{DurationMs, HOUR, MINUTE, SECOND, TimeRange, Timestamp};
use tidemill_policy::HoursSettings;
use tidemill_storage::to_bson_time;

use super::document::DocumentLayout;

/// The field names `00` to `59`, concatenated so that no name has to be formatted.
const FIELD_NAMES: &str = "000102030405060708091011121314151617181920212223242526272829\
                           303132333435363738394041424344454647484950515253545556575859";

/// The unit of each nesting level, and the number of digits in its field names.
const LEVELS: [(DurationMs, usize); 3] = [(MINUTE, 2), (SECOND, 2), (100, 1)];

/// Buffers are preallocated: an hour has thousands of subdocuments, and reallocation would dominate the cost.
const BYTES_PER_SLOT: usize = 13;
const EMPTY_DOCUMENT: &[u8] = &[5, 0, 0, 0, 0];

pub(crate) struct HoursLayout {
    settings: HoursSettings,
    /// Empty until a slot of the current hour has a value.
    slots: Vec<Option<f64>>,
}

impl HoursLayout {
    pub fn new(settings: HoursSettings) -> Self {
        HoursLayout { settings, slots: Vec::new() }
    }

    fn set_slot(&mut self, time: Timestamp, value: f64) {
        let slot_width = self.settings.slot.width();
        if self.slots.is_empty() {
            self.slots.resize((HOUR / slot_width) as usize, None);
        }
        self.slots[(time.offset_within(HOUR) / slot_width) as usize] = Some(value);
    }
}

impl DocumentLayout for HoursLayout {
    fn add_sample(&mut self, time: Timestamp, value: f64) {
        self.set_slot(time, value);
    }

    /// With `fill`, a slot gets the value that held at its start. A later sample in the slot overwrites it.
    fn try_add_interval(&mut self, range: TimeRange, value: f64) -> bool {
        if self.settings.fill {
            let slot_width = self.settings.slot.width();
            TimeRange { from: range.from.ceil_to(slot_width), ..range }
                .step_by(slot_width)
                .for_each(|start| self.set_slot(start, value));
        }
        true
    }

    fn flush_fields(&mut self, window: TimeRange, body: &mut RawDocumentBuf) -> Option<Timestamp> {
        if self.slots.is_empty() {
            return None;
        }
        let slot_width = self.settings.slot.width();
        body.append(cstr!("timestamp_hour"), to_bson_time(window.from));
        body.append(cstr!("slot_ms"), slot_width as i32);
        body.append(cstr!("values"), encode_slots(&self.slots, slot_width, &LEVELS));
        self.slots.clear();
        Some(window.from)
    }
}

/// Returns the whole minutes to patch for new samples within `invalidated_range`, or `None` if the document
/// should be rebuilt: a patch would save little, would span two hours, or would miss slots that `fill` changes.
pub(crate) fn find_patch_range(settings: HoursSettings, invalidated_range: TimeRange) -> Option<TimeRange> {
    let minutes = TimeRange {
        from: invalidated_range.from.floor_to(MINUTE),
        to: (invalidated_range.to - 1).floor_to(MINUTE) + MINUTE,
    };
    let is_small = minutes.duration() <= HOUR / 2 && minutes.to <= minutes.from.floor_to(HOUR) + HOUR;
    (is_small && !settings.fill && settings.slot.width() < MINUTE).then_some(minutes)
}

/// Returns the field of each minute in `minutes` under its dotted path. `samples` must be all their samples.
pub(crate) fn encode_patch(
    settings: HoursSettings,
    minutes: TimeRange,
    samples: &[(Timestamp, f64)],
) -> RawDocumentBuf {
    let slot_width = settings.slot.width();
    let mut slots = vec![None; (minutes.duration() / slot_width) as usize];
    for (time, value) in samples {
        slots[((*time - minutes.from) / slot_width) as usize] = Some(*value);
    }
    let first_minute = minutes.from.offset_within(HOUR) / MINUTE;
    let mut fields = RawDocumentBuf::new();
    for (minute, minute_slots) in (first_minute..).zip(slots.chunks((MINUTE / slot_width) as usize)) {
        let path = format!("values.{minute:02}");
        fields.append(as_field_name(&path), encode_slots(minute_slots, slot_width, &LEVELS[1..]));
    }
    fields
}

fn as_field_name(text: &str) -> &CStr {
    text.try_into().expect("a generated field name contains no NUL byte")
}

/// Encodes `slots` as a document with one field per unit of `levels[0]`, nested down to `slot_width`.
fn encode_slots(
    slots: &[Option<f64>],
    slot_width: DurationMs,
    levels: &[(DurationMs, usize)],
) -> RawDocumentBuf {
    let (unit, digit_count) = levels[0];
    let mut bytes = Vec::with_capacity(BYTES_PER_SLOT * slots.len());
    bytes.extend_from_slice(EMPTY_DOCUMENT);
    let mut document = RawDocumentBuf::from_bytes(bytes).expect("EMPTY_DOCUMENT is valid BSON");
    let mut null_subdocument = None;
    for (index, chunk) in slots.chunks((unit / slot_width).max(1) as usize).enumerate() {
        let number = index * (slot_width / unit).max(1) as usize;
        let name = as_field_name(&FIELD_NAMES[2 * number + 2 - digit_count..2 * number + 2]);
        if slot_width >= unit {
            document.append(name, chunk[0].map_or(RawBsonRef::Null, RawBsonRef::Double));
        } else if chunk.iter().all(Option::is_none) {
            let nulls = null_subdocument.get_or_insert_with(|| encode_slots(chunk, slot_width, &levels[1..]));
            document.append(name, &*nulls);
        } else {
            document.append(name, encode_slots(chunk, slot_width, &levels[1..]));
        }
    }
    document
}
