//! Resolves the names that a file uses to series, applying `--site`, `--device`, `--rename`, `--unit`,
//! `--events` and `--skip`.

use std::{
    collections::{BTreeSet, HashMap},
    fmt::{self, Write},
};

use anyhow::{Context, ensure};
use tidemill_core::{Labels, SeriesKind, SeriesName};
use tidemill_parsers::{normalize_unit, sanitize_name_segment};

use crate::{
    options::ImportOptions,
    series_buffer::{CellValue, SeriesBuffer, SourceColumn},
};

const MAX_SERIES: usize = 250_000;
const MAX_CACHE_ENTRIES: usize = 4 * MAX_SERIES;

/// The suffixes with which Grafana abbreviates large numbers. They scale the value, unlike a unit.
const MAGNITUDE_SUFFIXES: [&str; 6] = ["k", "K", "M", "Mil", "Bil", "Tri"];

/// What the file specifies about the series of one reading.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct SeriesDescriptor<'a> {
    pub site: Option<&'a str>,
    pub device: Option<&'a str>,
    pub metric: &'a str,
    /// Appended to `metric`, to distinguish several value columns in a row that names its metric.
    pub suffix: &'a str,
    pub unit: &'a str,
    /// The unit that follows the number in the cell.
    pub cell_unit: &'a str,
    /// The column header, by which flags can refer to the series.
    pub column: &'a str,
    pub labels: Option<&'a Labels>,
}

impl<'a> SeriesDescriptor<'a> {
    /// Sets the site, device and metric if `series` has three segments, and otherwise only the metric.
    pub fn with_series(self, series: &'a str) -> SeriesDescriptor<'a> {
        let mut segments = series.split('/');
        match [(); 4].map(|()| segments.next()) {
            [site, device, Some(metric), None] => SeriesDescriptor { site, device, metric, ..self },
            _ => SeriesDescriptor { metric: series, ..self },
        }
    }
}

pub(crate) struct SeriesRegistry<'a> {
    options: &'a ImportOptions,
    /// True if a previous pass found at most one device, which `--device` then renames.
    is_single_device: bool,
    /// The buffer index for each cache key of a descriptor, or `None` for a skipped series.
    descriptor_cache: HashMap<String, Option<usize>>,
    /// Reused for every lookup, to avoid an allocation per reading.
    cache_key: String,
    indexes_by_name: HashMap<SeriesName, usize>,
    pub buffers: Vec<SeriesBuffer>,
    /// Up to two device names from the file.
    pub devices: BTreeSet<String>,
    /// The names in flags that matched a column or metric.
    pub matched_flag_names: BTreeSet<String>,
}

impl<'a> SeriesRegistry<'a> {
    pub fn new(options: &'a ImportOptions, is_single_device: bool) -> Self {
        SeriesRegistry {
            options,
            is_single_device,
            descriptor_cache: HashMap::new(),
            cache_key: String::new(),
            indexes_by_name: HashMap::new(),
            buffers: Vec::new(),
            devices: BTreeSet::new(),
            matched_flag_names: BTreeSet::new(),
        }
    }

    pub fn contains(&self, name: &SeriesName) -> bool {
        self.indexes_by_name.contains_key(name)
    }

    /// Returns the buffer index for a reading, and creates the series if necessary. Returns `None` if the
    /// series is skipped, or if `value` is an outage of a series that does not exist yet.
    pub fn resolve_series(
        &mut self,
        descriptor: SeriesDescriptor,
        value: CellValue,
    ) -> anyhow::Result<Option<usize>> {
        let is_outage = value == CellValue::Outage;
        self.write_cache_key(descriptor, is_outage)?;
        if let Some(index) = self.descriptor_cache.get(&self.cache_key).copied().or(is_outage.then_some(None))
        {
            return Ok(index);
        }
        let index = self.resolve_uncached(descriptor, value)?;
        ensure!(
            self.descriptor_cache.len() < MAX_CACHE_ENTRIES,
            "the file has more than {MAX_SERIES} series; split it into several files"
        );
        self.descriptor_cache.insert(self.cache_key.clone(), index);
        self.write_cache_key(descriptor, true)?;
        self.descriptor_cache.insert(self.cache_key.clone(), index);
        Ok(index)
    }

    /// The key for an outage omits the units, because its cell has no number that a unit could follow.
    fn write_cache_key(&mut self, descriptor: SeriesDescriptor, is_outage: bool) -> fmt::Result {
        let SeriesDescriptor { site, device, metric, suffix, column, unit, cell_unit, .. } = descriptor;
        let (site, device) = (site.unwrap_or_default(), device.unwrap_or_default());
        self.cache_key.clear();
        write!(self.cache_key, "{site}\0{device}\0{metric}\0{suffix}\0{column}")?;
        if is_outage { Ok(()) } else { write!(self.cache_key, "\0{unit}\0{cell_unit}") }
    }

    fn resolve_uncached(
        &mut self,
        descriptor: SeriesDescriptor,
        value: CellValue,
    ) -> anyhow::Result<Option<usize>> {
        let ImportOptions { rename, unit, events, skip, .. } = self.options;
        let file_metric = if descriptor.suffix.is_empty() {
            descriptor.metric.to_owned()
        } else {
            format!("{}_{}", descriptor.metric, descriptor.suffix)
        };
        // A flag can refer to a series by its column, or by its metric before or after `--rename`.
        let mut match_flag = |flag_name: &String, metric: &str| {
            let is_match = [descriptor.column, &file_metric, metric].contains(&flag_name.as_str());
            self.matched_flag_names.extend(is_match.then(|| flag_name.clone()));
            is_match
        };
        let metric = rename
            .iter()
            .find(|(name, _)| match_flag(name, &file_metric))
            .map_or(&file_metric, |(_, metric)| metric);
        let unit =
            unit.iter().find(|(name, _)| match_flag(name, metric)).map_or(descriptor.unit, |(_, unit)| unit);
        let has_numeric_states = events.iter().any(|name| match_flag(name, metric));
        if skip.iter().any(|name| match_flag(name, metric)) {
            return Ok(None);
        }
        if self.devices.len() < 2 {
            self.devices.extend(descriptor.device.map(str::to_owned));
        }

        let name = self.build_series_name(descriptor, metric)?;
        let existing =
            self.indexes_by_name.get(&name).and_then(|index| self.buffers[*index].source_column.as_ref());
        if let Some(existing) = existing {
            let is_renamed = *metric != file_metric;
            ensure!(
                existing.header == descriptor.column || is_renamed,
                "the columns {:?} and {:?} both map to the series {name}; rename one with --rename COLUMN=METRIC",
                existing.header,
                descriptor.column
            );
            validate_cell_units(&name, &existing.cell_unit, descriptor.cell_unit)?;
        }
        let index = if has_numeric_states || matches!(value, CellValue::State(_) | CellValue::Interval { .. })
        {
            self.get_or_create_series(name, SeriesKind::Event, "")?
        } else {
            self.get_or_create_series(name, SeriesKind::Stream, normalize_unit(unit))?
        };
        let buffer = &mut self.buffers[index];
        buffer.labels = descriptor.labels.cloned().unwrap_or_default();
        if buffer.source_column.as_ref().is_none_or(|column| column.cell_unit.is_empty()) {
            buffer.source_column = Some(SourceColumn {
                header: descriptor.column.to_owned(),
                cell_unit: descriptor.cell_unit.to_owned(),
            });
        }
        Ok(Some(index))
    }

    fn build_series_name(&self, descriptor: SeriesDescriptor, metric: &str) -> anyhow::Result<SeriesName> {
        let site = (self.options.site.as_deref())
            .or(descriptor.site)
            .with_context(|| format!("the metric {metric:?} has no site; set one with --site"))?;
        let device_flag = self.options.device.as_deref();
        let device = device_flag
            .filter(|_| self.is_single_device)
            .or(descriptor.device.filter(|device| !device.is_empty()))
            .or(device_flag)
            .with_context(|| {
                format!("the metric {metric:?} has no device; set one with --device or --device-column")
            })?;
        let name = [site, device, metric].map(sanitize_name_segment).join("/");
        name.parse().with_context(|| format!("invalid series name {name:?}"))
    }

    /// Returns the buffer index of the series `name`. An empty `unit` is compatible with any unit.
    pub fn get_or_create_series(
        &mut self,
        name: SeriesName,
        kind: SeriesKind,
        unit: &str,
    ) -> anyhow::Result<usize> {
        if let Some(index) = self.indexes_by_name.get(&name) {
            let existing_unit = &self.buffers[*index].summary.unit;
            ensure!(
                existing_unit == unit || unit.is_empty(),
                "the series {name} has both the units {existing_unit:?} and {unit:?}; choose one with --unit, \
                 or separate the columns with --rename"
            );
            return Ok(*index);
        }
        let index = self.buffers.len();
        ensure!(
            index < MAX_SERIES,
            "the file has more than {MAX_SERIES} series; split it into several files"
        );
        self.indexes_by_name.insert(name.clone(), index);
        self.buffers.push(SeriesBuffer::new(name, kind, unit));
        Ok(index)
    }
}

/// Fails if two cells of the series `name` have units that imply different scales.
fn validate_cell_units(name: &SeriesName, first_unit: &str, second_unit: &str) -> anyhow::Result<()> {
    let units @ [first_unit, second_unit] = [first_unit, second_unit].map(normalize_unit);
    let is_unit_omitted = units.contains(&"") && !units.iter().any(|unit| MAGNITUDE_SUFFIXES.contains(unit));
    ensure!(
        first_unit == second_unit || is_unit_omitted,
        "the values of the series {name} have the suffixes {first_unit:?} and {second_unit:?}; \
         export them unformatted, in one unit"
    );
    Ok(())
}
