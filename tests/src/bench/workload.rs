//! The seeded workloads. Each series has its own generator, so that any one can be regenerated for verification.

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use rand_distr::StandardNormal;
use tidemill_core::{DurationMs, Timestamp};

pub type Samples = Vec<(Timestamp, f64)>;

/// The index of a series in its workload, and samples of that series.
pub type SeriesSamples = (usize, Samples);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DataPattern {
    /// Gaussian noise at 10 Hz with timestamp jitter, plus about one decaying burst per minute.
    Sound,
    /// A random walk in steps of 1/16 °C, which has a sample in 1% of the 100 ms intervals.
    Temperature,
    /// A random walk in steps of 0.1 with a sample every 5 s. 60% of the samples repeat the previous value.
    Hotel,
    /// One event every 20 s. The sample's value is the event's duration in milliseconds.
    Events,
}

#[derive(Debug, Clone, Copy)]
pub struct Workload {
    /// The first segment of each series name.
    pub site: &'static str,
    pub pattern: DataPattern,
    pub series_count: usize,
    pub start: Timestamp,
    /// The time span that one request contains of each of its series.
    pub round_duration: DurationMs,
    pub round_count: usize,
    pub seed: u64,
}

impl Workload {
    pub fn duration(&self) -> DurationMs {
        self.round_duration * self.round_count as i64
    }

    pub fn end(&self) -> Timestamp {
        self.start + self.duration()
    }

    pub fn format_series_name(&self, series_index: usize) -> String {
        format!("{}/d{series_index}/value", self.site)
    }

    /// Generates the samples of one series for all rounds.
    pub fn generate_series(&self, series_index: usize) -> Samples {
        self.create_generator(series_index).generate_until(self.end())
    }

    /// Generates the samples of all series, one round at a time.
    pub fn generate_rounds(&self) -> impl Iterator<Item = Vec<SeriesSamples>> {
        let mut generators: Vec<_> =
            (0..self.series_count).map(|series_index| self.create_generator(series_index)).collect();
        (1..=self.round_count as i64).map(move |round_number| {
            let round_end = self.start + round_number * self.round_duration;
            generators.iter_mut().map(|generator| generator.generate_until(round_end)).enumerate().collect()
        })
    }

    fn create_generator(&self, series_index: usize) -> SeriesGenerator {
        let rng = Xoshiro256PlusPlus::seed_from_u64(self.seed << 32 | series_index as u64);
        SeriesGenerator { pattern: self.pattern, rng, next_time: self.start, level: 0.0, decay_factor: 0.0 }
    }
}

struct SeriesGenerator {
    pattern: DataPattern,
    rng: Xoshiro256PlusPlus,
    /// The time of the next sample, before jitter.
    next_time: Timestamp,
    /// The amplitude of the current burst, or the position of the random walk.
    level: f64,
    /// The factor by which a burst's amplitude is multiplied for each sample.
    decay_factor: f64,
}

impl SeriesGenerator {
    fn generate_until(&mut self, end: Timestamp) -> Samples {
        let mut samples = Vec::new();
        while self.next_time < end {
            samples.push(self.generate_sample());
        }
        samples
    }

    /// Changing the order of the random draws changes the data, and makes results incomparable between builds.
    fn generate_sample(&mut self) -> (Timestamp, f64) {
        let SeriesGenerator { pattern, rng, next_time, level, decay_factor } = self;
        let draw_step = |rng: &mut Xoshiro256PlusPlus| if rng.random() { 1.0 } else { -1.0 };
        let time = *next_time;
        match pattern {
            DataPattern::Sound => {
                if rng.random_ratio(1, 600) {
                    *level = rng.random_range(200.0..3000.0);
                    // The burst decays to 1% within 10 to 100 samples.
                    *decay_factor = 0.01_f64.powf(1.0 / rng.random_range(10.0..100.0));
                }
                *level *= *decay_factor;
                let noise = 40.0 + 6.0 * rng.sample::<f64, _>(StandardNormal);
                *next_time += 100;
                (time + rng.random_range(0..5_i64), (noise + *level).round().clamp(1.0, 4095.0))
            }
            DataPattern::Temperature => {
                *level += draw_step(rng);
                let jitter = rng.random_range(0..5_i64);
                // The number of intervals without a sample has a geometric distribution with p = 0.01.
                let skipped_intervals = (rng.random_range(1e-9..1.0_f64).ln() / 0.99_f64.ln()) as i64;
                *next_time += 100 + 100 * skipped_intervals;
                (time + jitter, (336.0 + *level) / 16.0)
            }
            DataPattern::Hotel => {
                if rng.random_ratio(2, 5) {
                    *level = (*level + draw_step(rng)).clamp(-45.0, 45.0);
                }
                *next_time += 5000;
                (time, (215.0 + *level) / 10.0)
            }
            DataPattern::Events => {
                *next_time += 20_000;
                (time + rng.random_range(0..5000_i64), rng.random_range(100..9000).into())
            }
        }
    }
}
