//! A scenario that replays a CSV file. The header of each column selects the bricklet model that replays it.

use std::{fs, ops::RangeInclusive, path::Path, vec};

use anyhow::{Context, bail, ensure};
use csv::{ReaderBuilder, StringRecord, Trim};
use jiff::tz::TimeZone;
use tidemill_core::Timestamp;
use tidemill_parsers::{
    datetime::{self, DateOrder, ParsedDateTime},
    is_missing_value,
    numbers::NumberLiteral,
    parse_state,
};

use crate::{
    firmware::BrickletModel,
    packet::format_uid,
    scenario::{Frame, Scenario, Sensor},
};

const MAX_FILE_BYTES: u64 = 256 << 20;
const MAX_SENSORS: usize = 500;
const DELIMITERS: &[u8] = b",;\t|";
const TIME_KEYWORDS: &[&str] = &["date", "time", "timestamp", "datetime"];

struct SensorType {
    /// A column has this type if its header contains one of these words.
    keywords: &'static [&'static str],
    model: BrickletModel,
    uid_prefix: &'static str,
    raw_range: RangeInclusive<i32>,
}

/// The first matching type applies.
static SENSOR_TYPES: [SensorType; 5] = [
    SensorType {
        keywords: &["temp", "temperature"],
        model: BrickletModel::Temperature,
        uid_prefix: "Tmp",
        raw_range: -32_768..=32_767,
    },
    SensorType {
        keywords: &["db", "dba", "decibel"],
        model: BrickletModel::SoundPressureLevel,
        uid_prefix: "dB",
        raw_range: 0..=65_535,
    },
    SensorType {
        keywords: &["sound", "noise"],
        model: BrickletModel::SoundIntensity,
        uid_prefix: "Snd",
        raw_range: 0..=4095,
    },
    SensorType {
        keywords: &["motion", "pir"],
        model: BrickletModel::MotionDetector,
        uid_prefix: "Mot",
        raw_range: 0..=1,
    },
    SensorType {
        keywords: &["touch"],
        model: BrickletModel::MultiTouch,
        uid_prefix: "Tch",
        raw_range: 0..=8191,
    },
];

fn contains_keyword(column_name: &str, keywords: &[&str]) -> bool {
    let mut words = column_name.split(|character: char| !character.is_alphabetic());
    words.any(|word| keywords.contains(&word.to_lowercase().as_str()))
}

fn is_time_column(column_name: &str) -> bool {
    contains_keyword(column_name, TIME_KEYWORDS)
}

/// Returns `None` for a time column, and for a column that is not replayed.
fn find_sensor_type(column_name: &str) -> Option<&'static SensorType> {
    let sensor_type =
        SENSOR_TYPES.iter().find(|sensor_type| contains_keyword(column_name, sensor_type.keywords));
    sensor_type.filter(|_| !is_time_column(column_name))
}

fn is_header(row: &StringRecord) -> bool {
    row.iter().any(is_time_column) && row.iter().any(|cell| find_sensor_type(cell).is_some())
}

fn get_line_number(row: &StringRecord) -> u64 {
    row.position().map_or(0, csv::Position::line)
}

/// Returns the number of cells in `row`, excluding trailing empty ones.
fn count_used_cells(row: &StringRecord) -> usize {
    (0..row.len()).rfind(|index| !row[*index].is_empty()).map_or(0, |index| index + 1)
}

/// A time without a UTC offset is read as UTC, because playback uses only the intervals between rows.
fn parse_time(text: &str) -> Option<Timestamp> {
    let Some(parsed) = ParsedDateTime::parse(text) else { return datetime::parse_epoch(text) };
    // Rows are parsed independently, so 31/01/2024 must be rejected like the ambiguous 01/02/2024.
    let civil_time = parsed.to_civil(DateOrder::YearFirst).and(parsed.to_unambiguous_civil())?;
    datetime::resolve_local_time(civil_time, parsed.offset, Some(&TimeZone::UTC)).map(|[earlier, _]| earlier)
}

/// Parses a number without a unit, or a state such as `TRUE`.
fn parse_number(text: &str) -> Option<f64> {
    parse_state(text)
        .map(f64::from)
        .or_else(|| NumberLiteral::parse(text).filter(|literal| literal.unit.is_empty())?.to_f64_inferred())
}

struct CsvTable {
    header: StringRecord,
    /// The data rows, without empty rows and repeated headers.
    rows: Vec<StringRecord>,
    /// The index in a data row of the header's first column.
    first_column_index: usize,
}

impl CsvTable {
    /// Skips the lines before the header, and selects the delimiter that yields the most header columns.
    fn parse(text: &str) -> anyhow::Result<CsvTable> {
        let find_header = |delimiter| {
            let mut builder = ReaderBuilder::new();
            builder.delimiter(delimiter).has_headers(false).flexible(true).trim(Trim::All);
            let mut rows = builder.from_reader(text.as_bytes()).into_records().map_while(Result::ok);
            Some((rows.find(is_header)?, rows))
        };
        let (header, rows) = DELIMITERS
            .iter()
            .copied()
            .filter_map(find_header)
            .max_by_key(|(header, _)| header.len())
            .context(
                "no header names both a time (date, time, timestamp) and a sensor \
                 (temperature, sound, dB, motion, PIR, touch)",
            )?;
        let rows = Vec::from_iter(rows.filter(|row| count_used_cells(row) > 0 && *row != header));
        let first_row = rows.first().context("the file has no data rows after the header")?;
        // R's `write.table` starts each row with a row name, for which the header has no column.
        let has_row_names = rows.iter().all(|row| row.len() == header.len() + 1)
            && count_used_cells(first_row) > header.len();
        let first_column_index = usize::from(has_row_names);
        if let Some(row) = rows.iter().find(|row| count_used_cells(row) > header.len() + first_column_index) {
            bail!("line {} has more fields than the header", get_line_number(row));
        }
        Ok(CsvTable { header, rows, first_column_index })
    }

    /// Yields the index in a data row and the name of each column.
    fn columns(&self) -> impl Iterator<Item = (usize, &str)> {
        (self.first_column_index..).zip(&self.header)
    }

    /// Returns the time of each row, which may be split into a date column and a time column.
    fn parse_times(&self) -> anyhow::Result<Vec<Timestamp>> {
        let time_indexes =
            Vec::from_iter(self.columns().filter(|(_, name)| is_time_column(name)).map(|(index, _)| index));
        let parse_row = |row: &StringRecord| {
            let mut cells = Vec::from_iter(time_indexes.iter().filter_map(|index| row.get(*index)));
            // Puts the date before the time of day.
            cells.sort_by_key(|cell| cell.contains(':'));
            let text = cells.join(" ");
            parse_time(&text).with_context(|| {
                format!(
                    "line {}: {text:?} is not a time such as 2024-01-31 09:30:00; the year must come first",
                    get_line_number(row)
                )
            })
        };
        self.rows.iter().map(parse_row).collect()
    }

    /// Converts a column to the bricklet's raw integers. A missing value becomes `None`.
    fn parse_raw_values(
        &self,
        column_index: usize,
        sensor_type: &SensorType,
    ) -> anyhow::Result<Vec<Option<i32>>> {
        let cells =
            self.rows.iter().map(|row| (get_line_number(row), row.get(column_index).unwrap_or_default()));
        let parse_cell = |(line_number, cell): (u64, &str)| {
            if is_missing_value(cell) {
                return Ok(None);
            }
            parse_number(cell)
                .map(Some)
                .with_context(|| format!("line {line_number}: {cell:?} is not a number"))
        };
        let numbers = cells.clone().map(parse_cell).collect::<anyhow::Result<Vec<_>>>()?;
        let scale = match sensor_type.model {
            BrickletModel::Temperature => 100.0,
            BrickletModel::SoundPressureLevel => 10.0,
            // The bricklet reports integers, so a column with fractions is taken as volts and replayed as millivolts.
            BrickletModel::SoundIntensity if numbers.iter().flatten().any(|number| number.fract() != 0.0) => {
                1000.0
            }
            _ => 1.0,
        };
        let raw_range = &sensor_type.raw_range;
        let convert_number = |(number, (line_number, cell)): (Option<f64>, (u64, &str))| {
            let raw_value = number.map(|number| (number * scale).round() as i32);
            ensure!(
                raw_value.is_none_or(|raw_value| raw_range.contains(&raw_value)),
                "line {line_number}: {cell} is outside {} to {}",
                f64::from(*raw_range.start()) / scale,
                f64::from(*raw_range.end()) / scale
            );
            Ok(raw_value)
        };
        numbers.into_iter().zip(cells).map(convert_number).collect()
    }
}

#[derive(Debug)]
pub struct Recording {
    sensors: Vec<Sensor>,
    frames: vec::IntoIter<Frame>,
}

impl Recording {
    pub fn from_file(path: &Path) -> anyhow::Result<Recording> {
        let read_file = || {
            ensure!(
                fs::metadata(path)?.len() <= MAX_FILE_BYTES,
                "the file is larger than {} MiB",
                MAX_FILE_BYTES >> 20
            );
            Recording::parse(&encoding_rs::UTF_8.decode(&fs::read(path)?).0)
        };
        read_file().with_context(|| format!("cannot replay {}", path.display()))
    }

    fn parse(text: &str) -> anyhow::Result<Recording> {
        let table = CsvTable::parse(text)?;
        let mut frames =
            Vec::from_iter(table.parse_times()?.into_iter().map(|time| Frame { time, values: Vec::new() }));
        let mut sensors: Vec<Sensor> = Vec::new();
        for (column_index, name) in table.columns() {
            let Some(sensor_type) = find_sensor_type(name) else { continue };
            ensure!(sensors.len() < MAX_SENSORS, "the file has more than {MAX_SENSORS} sensor columns");
            let raw_values = table
                .parse_raw_values(column_index, sensor_type)
                .with_context(|| format!("column {name:?}"))?;
            frames.iter_mut().zip(raw_values).for_each(|(frame, raw_value)| frame.values.push(raw_value));
            let model = sensor_type.model;
            let same_model_count = sensors.iter().filter(|sensor| sensor.model == model).count();
            sensors.push(Sensor {
                uid: format_uid(sensor_type.uid_prefix, same_model_count),
                model,
                label: name.to_owned(),
            });
        }
        frames.sort_by_key(|frame| frame.time);
        // A bricklet always has a value, so the first frame gets the first value of each column.
        for (sensor_index, sensor) in sensors.iter().enumerate() {
            let first_value = frames.iter().find_map(|frame| frame.values[sensor_index]);
            ensure!(first_value.is_some(), "column {:?} is empty", sensor.label);
            frames[0].values[sensor_index] = first_value;
        }
        Ok(Recording { sensors, frames: frames.into_iter() })
    }
}

impl Iterator for Recording {
    type Item = Frame;

    fn next(&mut self) -> Option<Frame> {
        self.frames.next()
    }
}

impl Scenario for Recording {
    fn sensors(&self) -> Vec<Sensor> {
        self.sensors.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_frames(text: &str) -> Result<Vec<Frame>, String> {
        let recording = Recording::parse(text).map_err(|error| format!("{error:#}"))?;
        Ok(recording.collect())
    }

    #[test]
    fn csv_dialects_yield_the_same_frames() {
        let expected = Ok(vec![
            Frame { time: Timestamp::from_millis(1000), values: vec![Some(-500), Some(80), Some(0)] },
            Frame { time: Timestamp::from_millis(31_000), values: vec![Some(2494), None, Some(1)] },
        ]);
        for text in [
            "Time,Date,S1_Temp,CO2,S1_Sound,PIR\n00:00:01,1970/01/01,-5,1,0.08,0\n00:00:31,1970/01/01,24.94,1,,1\n",
            "Room 1\r\n\r\ntime;Temp (°C);sound;motion;\r\n1970-01-01 00:00:31;24,94;NA;TRUE;\r\n;;;;\r\n1970-01-01 00:00:01;-5;0,08;FALSE;\r\n",
            "\"date\",\"temp\",\"sound\",\"motion\"\n\"1\",\"1970-01-01T01:00:01+01:00\",-5,8e-2,0\n\"2\",\"1970-01-01T00:00:31Z\",24.94,nan,1\n",
        ] {
            assert_eq!(parse_frames(text), expected, "{text}");
        }
    }

    #[test]
    fn parse_error_has_the_line_number() {
        let get_error = |row| parse_frames(&format!("time,temp\n{row}\n")).unwrap_err();
        assert_eq!(get_error("2024-01-01 00:00,warm"), "column \"temp\": line 2: \"warm\" is not a number");
        assert_eq!(
            get_error("2024-01-01 00:00,900"),
            "column \"temp\": line 2: 900 is outside -327.68 to 327.67"
        );
        assert!(get_error("01/02/2024 00:00,1").contains("the year must come first"));
    }
}
