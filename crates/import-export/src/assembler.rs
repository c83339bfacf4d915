//! Groups the readings of a file by series, and emits them in batches.

use std::{collections::BTreeMap, fmt, mem::take};

use tidemill_core::{Column, Event, EventState, MINUTE, Point, SeriesKind, SeriesName, TimeRange, Timestamp};

use crate::{
    coverage::DeviceCoverage,
    options::ImportOptions,
    row_time::{RowOrder, TimeCandidates},
    series_buffer::{CellValue, PreviousRow, SeriesBuffer},
    series_registry::{SeriesDescriptor, SeriesRegistry},
    summary::{ImportSummary, SeriesSummary},
};

const READINGS_PER_BATCH: usize = 200_000;

#[derive(Debug, Default)]
pub struct ImportBatch {
    pub streams: Vec<Column<Point>>,
    pub events: Vec<Column<Event>>,
    /// The line that the import has reached, for progress reports.
    pub last_line: u64,
}

pub(crate) type BatchConsumer<'a> = &'a mut dyn FnMut(ImportBatch) -> anyhow::Result<()>;

#[derive(Clone, Copy)]
struct Reading {
    buffer_index: usize,
    times: TimeCandidates,
    value: CellValue,
}

/// The state of one pass over a file.
pub(crate) struct SeriesAssembler<'a> {
    options: &'a ImportOptions,
    row_order: RowOrder,
    /// The summary of the previous pass, or `None` in the first.
    previous_summary: Option<&'a ImportSummary>,
    consume_batch: BatchConsumer<'a>,
    registry: SeriesRegistry<'a>,
    /// The coverage of each device whose states are logged on change, by the name of its `online` series.
    device_coverage: BTreeMap<SeriesName, DeviceCoverage>,
    /// The number of readings since the last batch.
    buffered_count: usize,
    summary: ImportSummary,
    /// The buffer index and the time of the most recent reading.
    last_reading: Option<(usize, Timestamp)>,
    /// The readings of the current row, if its local time is ambiguous.
    ambiguous_readings: Vec<Reading>,
}

impl<'a> SeriesAssembler<'a> {
    pub fn new(
        options: &'a ImportOptions,
        row_order: RowOrder,
        previous_summary: Option<&'a ImportSummary>,
        consume_batch: BatchConsumer<'a>,
    ) -> Self {
        let is_single_device = previous_summary.is_some_and(|summary| summary.devices.len() < 2);
        SeriesAssembler {
            options,
            row_order,
            previous_summary,
            consume_batch,
            registry: SeriesRegistry::new(options, is_single_device),
            device_coverage: BTreeMap::new(),
            buffered_count: 0,
            summary: ImportSummary::default(),
            last_reading: None,
            ambiguous_readings: Vec::new(),
        }
    }

    /// Completes the previous line, and emits a batch if enough readings are buffered.
    pub fn start_line(&mut self, line: u64) -> anyhow::Result<()> {
        self.append_ambiguous_readings()?;
        self.summary.line_count = line;
        if self.buffered_count >= READINGS_PER_BATCH { self.flush_batch() } else { Ok(()) }
    }

    /// Records that the current line, or one of its values, is not imported.
    pub fn record_skipped_line(&mut self, reason: fmt::Arguments) {
        self.summary.record_skipped_line(self.summary.line_count, reason);
    }

    pub fn record_rounded_values(&mut self, count: usize) {
        self.summary.rounded_value_count += count as u64;
    }

    pub fn record_text_column(&mut self, column: &str) {
        self.summary.record_text_column(column);
    }

    pub fn add_reading(
        &mut self,
        descriptor: SeriesDescriptor,
        times: TimeCandidates,
        value: CellValue,
    ) -> anyhow::Result<()> {
        let Some(buffer_index) = self.registry.resolve_series(descriptor, value)? else { return Ok(()) };
        let reading = Reading { buffer_index, times, value };
        if times[0] != times[1] {
            self.ambiguous_readings.push(reading);
            return Ok(());
        }
        self.append_ambiguous_readings()?;
        self.append_reading(reading)
    }

    /// Appends first the readings whose own series shows that the local time is in its second occurrence, so
    /// that the other columns of the row can follow them.
    fn append_ambiguous_readings(&mut self) -> anyhow::Result<()> {
        let mut readings = take(&mut self.ambiguous_readings);
        readings.sort_by_key(|reading| {
            !self.registry.buffers[reading.buffer_index]
                .has_passed_first_occurrence(reading.times, self.row_order)
        });
        readings.into_iter().try_for_each(|reading| self.append_reading(reading))
    }

    /// Returns true if the most recent reading came from another column of the same device, and is past the
    /// first occurrence of the ambiguous time of `reading`. A sparse column cannot detect that from its own rows.
    fn has_other_column_passed(&self, reading: &Reading) -> bool {
        let Some((last_index, last_time)) = self.last_reading else { return false };
        let [earlier, later] = reading.times;
        let has_passed = match self.row_order {
            RowOrder::Ascending => (earlier + 1..=later).contains(&last_time),
            RowOrder::Descending => (earlier..later).contains(&last_time),
        };
        let buffers = [reading.buffer_index, last_index].map(|index| &self.registry.buffers[index]);
        let headers = buffers.map(|buffer| buffer.source_column.as_ref().map(|column| &column.header));
        has_passed
            && headers[0] != headers[1]
            && buffers[0].name.online_series() == buffers[1].name.online_series()
    }

    /// Selects the time of `reading` from its candidates, based on the order of the rows.
    fn select_time(&self, reading: &Reading) -> Timestamp {
        let [earlier, later] = reading.times;
        if earlier == later {
            return earlier;
        }
        let buffer = &self.registry.buffers[reading.buffer_index];
        let is_second_occurrence = buffer.has_passed_first_occurrence(reading.times, self.row_order)
            || self.has_other_column_passed(reading);
        if is_second_occurrence == (self.row_order == RowOrder::Ascending) { later } else { earlier }
    }

    /// Converts the value of `reading` to the kind of its series. An incompatible value is recorded as skipped.
    fn convert_value(&mut self, reading: &Reading) -> Option<CellValue> {
        let buffer = &self.registry.buffers[reading.buffer_index];
        let (actual, expected): (&dyn fmt::Display, _) = match (buffer.summary.kind, &reading.value) {
            (SeriesKind::Event, &CellValue::Number { value: value @ (0.0 | 1.0), .. }) => {
                return Some(CellValue::State(value == 1.0));
            }
            (SeriesKind::Stream, CellValue::Outage) => return Some(CellValue::Gap),
            (SeriesKind::Stream, CellValue::Number { .. } | CellValue::Gap)
            | (SeriesKind::Event, CellValue::State(_) | CellValue::Interval { .. } | CellValue::Outage) => {
                return Some(reading.value);
            }
            (SeriesKind::Event, CellValue::Number { value, .. }) => (value, "on or off"),
            (SeriesKind::Event, CellValue::Gap) => (&"an empty value", "on or off"),
            (SeriesKind::Stream, CellValue::State(_)) => (&"an on or off state", "a number"),
            (SeriesKind::Stream, CellValue::Interval { .. }) => (&"an event", "a number"),
        };
        self.summary.record_skipped_line(
            self.summary.line_count,
            format_args!("the series {} expects {expected}, but the line has {actual}", buffer.name),
        );
        None
    }

    fn append_reading(&mut self, reading: Reading) -> anyhow::Result<()> {
        let Some(mut value) = self.convert_value(&reading) else { return Ok(()) };
        let mut time = self.select_time(&reading);
        if let CellValue::Interval { end, .. } = &mut value {
            // Select the start and the end so that the event does not end before it starts.
            let [earlier_end, later_end] = *end;
            time = if time <= later_end { time } else { reading.times[0] };
            *end = [if time <= earlier_end { earlier_end } else { later_end }; 2];
        }
        self.last_reading = Some((reading.buffer_index, time));
        self.buffered_count += 1;

        let line = self.summary.line_count;
        let buffer = &mut self.registry.buffers[reading.buffer_index];
        let spacing = buffer.previous_row.map(|previous| (time - previous.time) * self.row_order.sign());
        buffer.summary.row_count += 1;
        buffer.summary.extend_range(time);
        if spacing == Some(0) && buffer.previous_row.and_then(|previous| previous.value) != Some(value) {
            buffer.summary.time_collisions.record_line(line);
        }
        if spacing.is_some_and(|spacing| spacing < 0) {
            buffer.summary.out_of_order_rows.record_line(line);
            self.summary.record_out_of_order_line(line);
        }

        match value {
            CellValue::Number { value, hold_timeout } => {
                let hold_timeout = hold_timeout.or(self.options.hold_timeout).unwrap_or(0);
                buffer.points.extend(Point::sample(time, value, hold_timeout));
            }
            CellValue::Gap => buffer.points.push(Point::gap(time)),
            CellValue::Outage => {
                buffer.add_outage(time, self.row_order);
                self.device_coverage.entry(buffer.name.online_series()).or_default().add_outage(time);
            }
            CellValue::Interval { end: [end, _], state } => {
                buffer.events.push(Event {
                    start: time,
                    end,
                    state: state.unwrap_or(EventState::Closed),
                    hold_timeout: 0,
                    revision: 0,
                });
                // Only Tidemill's own export has a state column, and it exports the `online` series with the samples.
                if state.is_none() {
                    self.device_coverage
                        .entry(buffer.name.online_series())
                        .or_default()
                        .add_observation(time, end);
                }
            }
            CellValue::State(is_on) => self.append_state(reading.buffer_index, time, is_on)?,
        }
        self.registry.buffers[reading.buffer_index].previous_row =
            Some(PreviousRow { time, value: Some(value), spacing });
        Ok(())
    }

    fn append_state(&mut self, buffer_index: usize, time: Timestamp, is_on: bool) -> anyhow::Result<()> {
        let buffer = &mut self.registry.buffers[buffer_index];
        let previous_summary = self.previous_summary.and_then(|summary| summary.series.get(&buffer.name));
        let is_sampled = previous_summary.is_some_and(SeriesSummary::is_sampled);
        buffer.add_state(time, is_on, self.row_order, self.options.hold_timeout.or(is_sampled.then_some(0)));
        if is_sampled {
            let online_series = buffer.name.online_series();
            self.append_online_sample(online_series, time)?;
        } else if previous_summary.is_some() || !buffer.summary.is_sampled() {
            // The first pass omits series that already appear to be sampled, so that it does not retain every row.
            self.device_coverage.entry(buffer.name.online_series()).or_default().add_observation(time, time);
        }
        Ok(())
    }

    /// Derives a sample of `online_series` from a periodically sampled state, unless the file contains that series.
    fn append_online_sample(&mut self, online_series: SeriesName, time: Timestamp) -> anyhow::Result<()> {
        let previous_summary = self.previous_summary.and_then(|summary| summary.series.get(&online_series));
        if previous_summary.is_some_and(|summary| summary.row_count > 0) {
            return Ok(());
        }
        let index = self.registry.get_or_create_series(online_series, SeriesKind::Stream, "")?;
        let buffer = &mut self.registry.buffers[index];
        // One sample per minute suffices for an inferred hold timeout, but `--hold` can be shorter than that.
        let hold_timeout = self.options.hold_timeout;
        if hold_timeout.is_some()
            || buffer.previous_row.is_none_or(|previous| (time - previous.time).abs() >= MINUTE)
        {
            buffer.points.extend(Point::sample(time, 1.0, hold_timeout.unwrap_or(0)));
            buffer.previous_row = Some(PreviousRow { time, value: None, spacing: None });
            buffer.summary.extend_range(time);
        }
        Ok(())
    }

    fn flush_batch(&mut self) -> anyhow::Result<()> {
        let mut batch = ImportBatch { last_line: self.summary.line_count, ..ImportBatch::default() };
        for SeriesBuffer { name, labels, summary, points, events, .. } in &mut self.registry.buffers {
            let had_no_records = summary.record_count == 0;
            summary.record_count += (points.iter().filter_map(Point::value).count() + events.len()) as u64;
            if !points.is_empty() {
                let column = Column::new(name.clone(), &summary.unit, take(points));
                batch.streams.push(Column { labels: take(labels), ..column });
            } else if summary.kind == SeriesKind::Event && (had_no_records || !events.is_empty()) {
                // An empty column registers an event series that was never on.
                let column = Column::new(name.clone(), "", take(events));
                batch.events.push(Column { labels: take(labels), ..column });
            }
        }
        self.buffered_count = 0;
        (self.consume_batch)(batch)
    }

    /// Emits the last batch, including the derived `online` series, and returns the summary of the pass.
    pub fn finish(mut self) -> anyhow::Result<ImportSummary> {
        self.append_ambiguous_readings()?;
        self.registry.buffers.iter_mut().for_each(|buffer| buffer.events.extend(buffer.current_event.take()));
        for (online_series, coverage) in take(&mut self.device_coverage) {
            let points = coverage.into_points(self.options.hold_timeout);
            if let (Some(first), Some(last)) = (points.first(), points.last())
                && !self.registry.contains(&online_series)
            {
                let index = self.registry.get_or_create_series(online_series, SeriesKind::Stream, "")?;
                let buffer = &mut self.registry.buffers[index];
                buffer.summary.range = TimeRange { from: first.time, to: last.time + 1 };
                buffer.points = points;
            }
        }
        self.flush_batch()?;
        let mut summary = self.summary;
        summary.series =
            self.registry.buffers.into_iter().map(|buffer| (buffer.name, buffer.summary)).collect();
        summary.devices = self.registry.devices;
        summary.matched_flag_names = self.registry.matched_flag_names;
        Ok(summary)
    }
}
