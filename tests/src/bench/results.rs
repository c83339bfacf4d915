//! The measurements of all runs, reported as medians, ranges and ratios.

use serde_json::{Value, json};

/// Microseconds of CPU time per reading.
pub const CPU_MICROS_UNIT: &str = "µs of CPU";

const MARKDOWN_HEADER: &str =
    "| Work | Who | Median (range) | Tidemill's lead: on MongoDB, embedded |\n|---|---|---|---|\n";

/// One metric of one system. A label and a unit together identify a metric.
struct ResultRow {
    label: String,
    unit: &'static str,
    system_name: &'static str,
    /// The value of each run, in ascending order.
    values: Vec<f64>,
}

impl ResultRow {
    fn median(&self) -> f64 {
        (self.values[(self.values.len() - 1) / 2] + self.values[self.values.len() / 2]) / 2.0
    }

    fn is_tidemill(&self) -> bool {
        self.system_name.starts_with("Tidemill")
    }

    fn has_metric(&self, label: &str, unit: &str) -> bool {
        self.label == label && self.unit == unit
    }
}

#[derive(Default)]
pub struct ResultTable {
    /// The rows of one metric are adjacent.
    rows: Vec<ResultRow>,
}

impl ResultTable {
    /// Adds the value of one run, and prints it to stderr as progress.
    pub fn record(&mut self, label: &str, unit: &'static str, system_name: &'static str, value: f64) {
        eprintln!("{label}: {system_name} {} {unit}", format_value(value));
        let existing_index =
            self.rows.iter().position(|row| row.has_metric(label, unit) && row.system_name == system_name);
        let row_index = existing_index.unwrap_or_else(|| {
            let last_index = self.rows.iter().rposition(|row| row.has_metric(label, unit));
            let new_index = last_index.map_or(self.rows.len(), |last_index| last_index + 1);
            self.rows.insert(
                new_index,
                ResultRow { label: label.to_owned(), unit, system_name, values: Vec::new() },
            );
            new_index
        });
        let values = &mut self.rows[row_index].values;
        values.push(value);
        values.sort_by(f64::total_cmp);
    }

    pub fn to_markdown(&self) -> String {
        let format_row = |row: &ResultRow| {
            let ratios: Vec<_> =
                self.compute_ratios(row).iter().map(|ratio| format!("{ratio:.2}×")).collect();
            let [median, min, max] =
                [row.median(), row.values[0], row.values[row.values.len() - 1]].map(format_value);
            let ResultRow { label, unit, system_name, .. } = row;
            format!("| {label}, {unit} | {system_name} | {median} ({min}–{max}) | {} |\n", ratios.join(", "))
        };
        MARKDOWN_HEADER.to_owned() + &self.rows.iter().map(format_row).collect::<String>()
    }

    pub fn to_json(&self) -> Value {
        let encode_row = |row: &ResultRow| {
            json!({
                "work": row.label,
                "unit": row.unit,
                "who": row.system_name,
                "median": row.median(),
                "runs": row.values,
                "ratios": self.compute_ratios(row),
            })
        };
        self.rows.iter().map(encode_row).collect()
    }

    /// Compares each Tidemill row of the same metric with `peer_row`. A ratio above 1 means that Tidemill is
    /// better: higher for a rate, and lower for any other unit. Empty if `peer_row` is itself a Tidemill row.
    fn compute_ratios(&self, peer_row: &ResultRow) -> Vec<f64> {
        if peer_row.is_tidemill() {
            return Vec::new();
        }
        let exponent = if peer_row.unit.ends_with("/s") { 1 } else { -1 };
        self.rows
            .iter()
            .filter(|row| row.is_tidemill() && row.has_metric(&peer_row.label, peer_row.unit))
            .map(|tidemill_row| (tidemill_row.median() / peer_row.median()).powi(exponent))
            .collect()
    }
}

/// Formats `value` with three significant digits, and the suffix `k` or `M` where it applies.
fn format_value(value: f64) -> String {
    let (scale, suffix) =
        [(1e6, "M"), (1e3, "k")].into_iter().find(|(scale, _)| value >= *scale).unwrap_or((1.0, ""));
    let rounded_value: f64 = format!("{:.2e}", value / scale).parse().unwrap();
    format!("{rounded_value}{suffix}")
}
