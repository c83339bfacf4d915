//! Compares the candidate views for a series and selects one. No I/O and no clock.

use tidemill_core::{
    DAY, DurationMs, Event, HOUR, MINUTE, Point, Record, SECOND, SeriesName, block, boundaries::Step,
};
use tidemill_policy::{
    BinsSettings, ChangesSettings, HoursSettings, RetentionPeriod, SlotWidth, ViewSettings, WindowWidth,
};

use super::{
    profile::{SampleProfile, compute_median_interval, count_windows},
    result::{Recommendation, ViewCandidate},
};

const MIN_SLOT_WIDTH: DurationMs = 100;
const SLOT_WIDTHS: [DurationMs; 4] = [MIN_SLOT_WIDTH, SECOND, 10 * SECOND, MINUTE];

/// A `bins` window longer than a minute is a candidate only if it has at most this many samples on average.
const MAX_SAMPLES_PER_LONG_WINDOW: f64 = 60.0;

/// Less frequent bursts are treated as sensor errors.
const MIN_BURSTS_PER_DAY: f64 = 3.0;

/// The default capacity of a bucket, its size without events, and the size of each event.
const EVENTS_PER_BUCKET: usize = 100;
const BUCKET_BYTES: usize = 150;
const EVENT_BYTES: usize = 71;

/// Returns `None` without two samples between which a value held. `points` must be normalized.
pub(super) fn recommend_for_points(
    series: &SeriesName,
    unit: &str,
    points: &[Point],
) -> Option<Recommendation> {
    let profile = SampleProfile::from_points(points)?;
    let SampleProfile { samples, changes, burst_peaks, covered_days, .. } = &profile;
    let candidates = evaluate_candidates(&profile, series, points);

    let bursts_per_day = burst_peaks.len() as f64 / covered_days;
    let is_bursty = bursts_per_day >= MIN_BURSTS_PER_DAY && burst_peaks.len() > 1;
    let max_slot_ms =
        candidates
            .iter()
            .filter(|(_, candidate)| profile.has_tolerable_losses(candidate))
            .filter_map(|(settings, _)| {
                if let ViewSettings::Hours(hours) = settings { Some(hours.slot.width()) } else { None }
            })
            .max();
    let (best_settings, best_candidate) = candidates
        .iter()
        .filter(|(settings, candidate)| {
            if is_bursty {
                matches!(settings, ViewSettings::Changes(_))
            } else {
                profile.has_tolerable_losses(candidate)
            }
        })
        .min_by(|(_, left), (_, right)| left.bytes_per_day.total_cmp(&right.bytes_per_day))?
        .clone();

    let block_bytes: usize =
        block::split_into_blocks(points).map(|points| block::encode_points(points).len()).sum();
    let blocks = ViewCandidate {
        name: "blocks (always kept)".to_owned(),
        bytes_per_day: block_bytes as f64 / covered_days,
        documents_per_day: points.len() as f64 / block::TARGET_POINTS as f64 / covered_days,
        writes_per_day: profile.count_sample_windows(MINUTE) / covered_days,
        ..ViewCandidate::default()
    };
    let changed_slot_count = count_windows(changes.iter().map(|(time, _)| *time), MIN_SLOT_WIDTH);
    Some(Recommendation {
        series: series.to_string(),
        unit: unit.to_owned(),
        from: samples[0].0,
        to: samples[samples.len() - 1].0,
        readings_per_day: samples.len() as f64 / covered_days,
        changes_per_day: (changes.len() - 1) as f64 / covered_days,
        median_run_ms: compute_median_interval(changes),
        sparsity: (1.0 - changed_slot_count * MIN_SLOT_WIDTH as f64 / (covered_days * DAY as f64)).max(0.0),
        max_slot_ms,
        bursts_per_day,
        candidates: candidates.into_iter().map(|(_, candidate)| candidate).chain([blocks]).collect(),
        recommended_candidate: best_candidate.name,
        reason: describe_reason(best_settings, is_bursty).to_owned(),
        configuration: format_configuration(series, best_settings),
    })
}

/// Compares buckets with slots that contain 1 during an event. Returns `None` for fewer than two events.
pub(super) fn recommend_for_events(series: &SeriesName, events: &[Event]) -> Option<Recommendation> {
    let edges = events.iter().flat_map(|event| [(event.start, 1.0), (event.end.max(event.start + 1), 0.0)]);
    let mut points: Vec<_> = edges.filter_map(|(time, value)| Point::sample(time, value, u32::MAX)).collect();
    Point::normalize(&mut points);
    let event_count = events.len();
    let mut recommendation = recommend_for_points(series, "", &points).filter(|_| event_count > 1)?;
    let days = (recommendation.to - recommendation.from) as f64 / DAY as f64;
    let byte_count = event_count * EVENT_BYTES + event_count.div_ceil(EVENTS_PER_BUCKET) * BUCKET_BYTES;
    recommendation.candidates.retain(|candidate| candidate.name.starts_with("hours"));
    recommendation.candidates.push(ViewCandidate {
        name: "buckets".to_owned(),
        bytes_per_day: byte_count as f64 / days,
        documents_per_day: event_count as f64 / EVENTS_PER_BUCKET as f64 / days,
        writes_per_day: count_windows(points.iter().map(|point| point.time), MINUTE) / days,
        ..ViewCandidate::default()
    });
    Some(Recommendation {
        readings_per_day: event_count as f64 / days,
        recommended_candidate: "buckets".to_owned(),
        reason: "Events come at no fixed rate, so slots would be mostly empty or miss short ones. \
                 Buckets hold each with its own start and end."
            .to_owned(),
        configuration: "# Events are always kept in buckets, so there is nothing to set.\n".to_owned(),
        ..recommendation
    })
}

fn evaluate_candidates(
    profile: &SampleProfile,
    series: &SeriesName,
    points: &[Point],
) -> Vec<(ViewSettings, ViewCandidate)> {
    let retention = RetentionPeriod::Forever;
    let mut candidates = Vec::new();
    for width in SLOT_WIDTHS {
        let settings = ViewSettings::Hours(HoursSettings {
            slot: SlotWidth(width),
            fill: width > MIN_SLOT_WIDTH,
            retention,
        });
        let mut candidate =
            profile.measure_cost(format!("hours of {}", Step::Fixed(width)), series, points, settings);
        profile.add_slot_losses(width, &mut candidate);
        candidates.push((settings, candidate));
    }
    for width in [MINUTE, HOUR, DAY] {
        if width == MINUTE
            || profile.samples.len() as f64 / profile.count_sample_windows(width)
                <= MAX_SAMPLES_PER_LONG_WINDOW
        {
            let settings = ViewSettings::Bins(BinsSettings { window: WindowWidth(width), retention });
            let name = format!("bins of {}", Step::Fixed(width));
            candidates.push((settings, profile.measure_cost(name, series, points, settings)));
        }
    }
    let settings = ViewSettings::Changes(ChangesSettings { retention });
    candidates.push((settings, profile.measure_cost("changes".to_owned(), series, points, settings)));
    candidates
}

fn describe_reason(settings: ViewSettings, is_bursty: bool) -> &'static str {
    match settings {
        _ if is_bursty => {
            "It has short bursts that must not be missed, so do not coarsen it. Runs keep each change with its own time and length."
        }
        ViewSettings::Changes(_) => {
            "It seldom changes, so most slots would be empty or repeat a value. Runs lose nothing, and are the smallest."
        }
        ViewSettings::Hours(HoursSettings { slot: SlotWidth(MIN_SLOT_WIDTH), .. }) => {
            "It changes all the time and coarser slots would lose too much, so the finest slots are well used."
        }
        ViewSettings::Hours(_) => {
            "It moves slowly and without bursts, so coarser slots miss only small changes, and are the smallest."
        }
        ViewSettings::Bins(_) => {
            "Its samples are too far apart or too varied for slots, and too seldom repeated for runs. Bins keep them all, and are the smallest."
        }
    }
}

/// Returns a `[[series]]` rule that enables one per-series view and disables the other two.
fn format_configuration(series: &SeriesName, settings: ViewSettings) -> String {
    let views = match settings {
        ViewSettings::Hours(hours) => {
            let slot = String::from(hours.slot);
            format!("hours = {{ slot = {slot:?}, fill = true }}\nbins = false\nchanges = false")
        }
        ViewSettings::Bins(bins) => {
            format!("hours = false\nbins = {{ window = {:?} }}\nchanges = false", String::from(bins.window))
        }
        ViewSettings::Changes(_) => "hours = false\nbins = false\nchanges = true".to_owned(),
    };
    let escaped_name = series.as_str().replace('\\', "\\\\").replace('"', "\\\"");
    format!("[[series]]\nmatch = \"{escaped_name}\"\n{views}\n")
}
