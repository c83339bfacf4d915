//! A seeded simulation of an office. Trips through the hallway to the kitchen or the bathroom produce correlated
//! motion, touches and sound. The trip rate and the temperature follow a daily cycle.

use std::ops::Range;

use jiff::tz::TimeZone;
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use rand_distr::StandardNormal;
use tidemill_core::{DurationMs, HOUR, MINUTE, Timestamp};

use crate::{
    firmware::BrickletModel,
    scenario::{Frame, Scenario, Sensor},
};

const FRAME_INTERVAL: DurationMs = 100;

// The electrodes of the Multi Touch bricklet, as bit masks.
const COFFEE_MACHINE: i32 = 1 << 0;
const FRIDGE: i32 = 1 << 1;
const BATHROOM_DOOR: i32 = 1 << 2;
const PROXIMITY: i32 = 1 << 12;

/// The mean number of trips in each local hour of the day.
const TRIPS_PER_HOUR: [f64; 24] = [
    1., 1., 1., 1., 1., 2., 4., 12., 34., 42., 30., 26., 48., 40., 26., 36., 24., 16., 9., 5., 3., 2., 2., 1.,
];

/// The UID, model and location of each sensor: four original models, their four successors, and all other models.
const SENSORS: [(&str, BrickletModel, &str); 26] = [
    ("Tmp", BrickletModel::Temperature, "desks"),
    ("Snd", BrickletModel::SoundIntensity, "kitchen door"),
    ("Mot", BrickletModel::MotionDetector, "hallway"),
    ("Tch", BrickletModel::MultiTouch, "kitchen"),
    ("Tmp2", BrickletModel::TemperatureV2, "desks"),
    ("Snd2", BrickletModel::SoundPressureLevel, "kitchen door"),
    ("Mot2", BrickletModel::MotionDetectorV2, "hallway"),
    ("Tch2", BrickletModel::MultiTouchV2, "kitchen"),
    ("Hum", BrickletModel::HumidityV2, "desks"),
    ("Lux", BrickletModel::AmbientLightV3, "desks"),
    ("Bar", BrickletModel::BarometerV2, "desks"),
    ("Air", BrickletModel::AirQuality, "desks"),
    ("Co2", BrickletModel::Co2V2, "meeting room"),
    ("Dust", BrickletModel::ParticulateMatter, "workshop"),
    ("Ptc", BrickletModel::IndustrialPtc, "freezer"),
    ("Ptc2", BrickletModel::PtcV2, "second freezer"),
    ("Tc", BrickletModel::ThermocoupleV2, "oven"),
    ("Vc", BrickletModel::VoltageCurrentV2, "battery"),
    ("Pwr", BrickletModel::EnergyMonitor, "kitchen"),
    ("Din", BrickletModel::IndustrialDigitalIn4V2, "doors"),
    ("Dir", BrickletModel::DistanceIrV2, "bin"),
    ("Dus", BrickletModel::DistanceUsV2, "tank"),
    ("Load", BrickletModel::LoadCellV2, "coffee beans"),
    ("Acc", BrickletModel::AccelerometerV2, "fridge"),
    ("Loop", BrickletModel::IndustrialDual020maV2, "boiler"),
    ("Led", BrickletModel::RgbLedV2, "hallway"),
];

/// Selects the bricklets that the office has.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BrickletSet {
    /// The first-generation temperature, sound, motion and touch bricklets.
    Original,
    /// The models that replace the original four.
    Successors,
    Both,
    /// One bricklet of every simulated model.
    All,
}

#[derive(Debug, Clone, Copy)]
enum Effect {
    Motion,
    /// Holds a bit mask of electrodes.
    Touch(i32),
    /// A sound that decays exponentially from this peak level, such as a door.
    DecayingSound(f64),
    /// A sound that stays near this level, such as a machine.
    SteadySound(f64),
    /// A sound that varies randomly up to this level, such as speech.
    FluctuatingSound(f64),
}

pub struct Office {
    bricklet_set: BrickletSet,
    time_zone: TimeZone,
    rng: Xoshiro256PlusPlus,
    next_frame_time: Timestamp,
    local_hour: usize,
    /// The current and the scheduled effects, with their time ranges.
    effects: Vec<(Range<Timestamp>, Effect)>,
    /// The true temperature in °C.
    temperature: f64,
    /// The sensor's latest measurement, in its resolution of 1/16 °C.
    measured_sixteenths: f64,
}

impl Office {
    /// The first frame is at `start_time`. The daily cycle follows `time_zone`.
    pub fn new(seed: u64, bricklet_set: BrickletSet, start_time: Timestamp, time_zone: TimeZone) -> Office {
        let rng = Xoshiro256PlusPlus::seed_from_u64(seed);
        let mut office = Office {
            bricklet_set,
            time_zone,
            rng,
            next_frame_time: start_time,
            local_hour: 0,
            effects: Vec::new(),
            temperature: 0.0,
            measured_sixteenths: 0.0,
        };
        office.update_local_hour();
        office.temperature = office.target_temperature();
        office.measured_sixteenths = (office.temperature * 16.0).round();
        office
    }

    pub fn next_frame_time(&self) -> Timestamp {
        self.next_frame_time
    }

    /// Schedules a trip to the coffee machine in three seconds, so that a demo shows activity at any hour.
    pub fn schedule_coffee_trip(&mut self) {
        self.schedule_trip(self.next_frame_time + 3000, true);
    }

    fn update_local_hour(&mut self) {
        self.local_hour =
            self.next_frame_time.to_jiff().map_or(0, |time| self.time_zone.to_datetime(time).hour() as usize);
    }

    /// The temperature in °C toward which heating and occupancy drive the room.
    fn target_temperature(&self) -> f64 {
        if (6..19).contains(&self.local_hour) { 21.4 + TRIPS_PER_HOUR[self.local_hour] / 50.0 } else { 20.2 }
    }

    /// Schedules `effect` for a random duration within `duration_seconds`, and returns its end time.
    fn add_effect(
        &mut self,
        start_time: Timestamp,
        duration_seconds: Range<f64>,
        effect: Effect,
    ) -> Timestamp {
        let end_time = start_time + (self.rng.random_range(duration_seconds) * 1000.0) as DurationMs;
        self.effects.push((start_time..end_time, effect));
        end_time
    }

    /// Schedules the effects of one trip to the kitchen or the bathroom, and of the return.
    fn schedule_trip(&mut self, start_time: Timestamp, is_coffee_trip: bool) {
        let mut time = self.add_effect(start_time, 5.0..8.0, Effect::Motion);
        let door_level = self.rng.random_range(300.0..1500.0);
        if is_coffee_trip || self.rng.random_bool(0.7) {
            self.add_effect(time, 0.8..1.5, Effect::DecayingSound(door_level));
            if is_coffee_trip || self.rng.random_bool(0.75) {
                self.add_effect(time + 1500, 3.5..4.5, Effect::Touch(PROXIMITY));
                time = self.add_effect(time + 2000, 0.8..2.5, Effect::Touch(COFFEE_MACHINE));
                time = self.add_effect(time + 500, 4.0..7.0, Effect::SteadySound(1400.0));
                time = self.add_effect(time, 12.0..20.0, Effect::SteadySound(330.0));
            }
            if self.rng.random_bool(0.45) {
                time = self.add_effect(time + 1000, 2.0..9.0, Effect::Touch(FRIDGE));
                time = self.add_effect(time, 0.5..1.0, Effect::DecayingSound(door_level * 1.5));
            }
            if self.rng.random_bool(TRIPS_PER_HOUR[self.local_hour] / 150.0) {
                time = self.add_effect(time, 20.0..120.0, Effect::FluctuatingSound(420.0));
            }
        } else {
            time = self.add_effect(time, 0.6..1.4, Effect::Touch(BATHROOM_DOOR));
            time = self.add_effect(time, 0.4..0.8, Effect::DecayingSound(door_level / 3.0))
                + self.rng.random_range(60_000..200_000);
            time = self.add_effect(time, 0.6..1.4, Effect::Touch(BATHROOM_DOOR));
        }
        self.add_effect(time + 3000, 5.0..8.0, Effect::Motion);
    }

    fn sample_standard_normal(&mut self) -> f64 {
        self.rng.sample(StandardNormal)
    }

    /// Advances the temperature by one frame. The measurement is quantized with a small hysteresis.
    fn update_temperature(&mut self) {
        self.temperature += (self.target_temperature() - self.temperature) * FRAME_INTERVAL as f64
            / (1.5 * HOUR as f64)
            + self.sample_standard_normal() * 0.0008;
        if (self.temperature * 16.0 + self.sample_standard_normal() * 0.03 - self.measured_sixteenths).abs()
            > 0.55
        {
            self.measured_sixteenths = (self.temperature * 16.0).round();
        }
    }

    fn sensor_specs(&self) -> &'static [(&'static str, BrickletModel, &'static str)] {
        match self.bricklet_set {
            BrickletSet::Original => &SENSORS[..4],
            BrickletSet::Successors => &SENSORS[4..8],
            BrickletSet::Both => &SENSORS[..8],
            BrickletSet::All => &SENSORS,
        }
    }
}

impl Iterator for Office {
    type Item = Frame;

    fn next(&mut self) -> Option<Frame> {
        let time = self.next_frame_time;
        if time.offset_within(MINUTE) < FRAME_INTERVAL {
            self.update_local_hour();
        }
        if self.rng.random_bool(TRIPS_PER_HOUR[self.local_hour] * FRAME_INTERVAL as f64 / HOUR as f64) {
            self.schedule_trip(time, false);
        }
        self.update_temperature();
        self.effects.retain(|(time_range, _)| time_range.end > time);

        let mut sound = 40.0 + self.sample_standard_normal() * 6.0;
        let mut motion = 0;
        let mut touch_mask = 0;
        for (time_range, effect) in self.effects.iter().filter(|(time_range, _)| time_range.contains(&time)) {
            match *effect {
                Effect::Motion => motion = 1,
                Effect::Touch(electrodes) => touch_mask |= electrodes,
                Effect::DecayingSound(peak) => {
                    sound += peak * (-(time - time_range.start) as f64 / 250.0).exp()
                }
                Effect::SteadySound(level) => sound += level * self.rng.random_range(0.85..1.15),
                Effect::FluctuatingSound(level) => sound += level * self.rng.random::<f64>().powi(3),
            }
        }
        let sound = sound.clamp(1.0, 4095.0);
        let get_raw_value = |model: BrickletModel| match model {
            BrickletModel::Temperature | BrickletModel::TemperatureV2 => {
                (self.measured_sixteenths * 6.25) as i32
            }
            BrickletModel::SoundIntensity => sound as i32,
            BrickletModel::SoundPressureLevel => (350.0 + 200.0 * (sound / 40.0).log10()) as i32,
            BrickletModel::MotionDetector
            | BrickletModel::MotionDetectorV2
            | BrickletModel::IndustrialDigitalIn4V2 => motion,
            BrickletModel::MultiTouch | BrickletModel::MultiTouchV2 => touch_mask,
            // The other models only fluctuate around their baseline values.
            _ => (sound as i32) % 7 - 3,
        };
        let values = self.sensor_specs().iter().map(|(_, model, _)| Some(get_raw_value(*model))).collect();
        self.next_frame_time += FRAME_INTERVAL;
        Some(Frame { time, values })
    }
}

impl Scenario for Office {
    fn sensors(&self) -> Vec<Sensor> {
        self.sensor_specs()
            .iter()
            .map(|&(uid, model, label)| Sensor { uid: uid.to_owned(), model, label: label.to_owned() })
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEMPERATURE: usize = 0;
    const SOUND: usize = 1;
    const MOTION: usize = 2;
    const TOUCH: usize = 3;

    /// Returns the sensor values of each frame from 08:00 to 10:00.
    fn simulate_morning(seed: u64) -> Vec<Vec<i32>> {
        let office =
            Office::new(seed, BrickletSet::Original, Timestamp::from_millis(8 * HOUR), TimeZone::UTC);
        office.take(72_000).map(|frame| frame.values.into_iter().flatten().collect()).collect()
    }

    #[test]
    fn frames_are_determined_by_the_seed() {
        assert!(simulate_morning(1) == simulate_morning(1));
        assert!(simulate_morning(1) != simulate_morning(2));
    }

    #[test]
    fn coffee_machine_touch_follows_motion_and_precedes_sound() {
        let frames = simulate_morning(1);
        let is_touched = |index: usize| frames[index][TOUCH] & COFFEE_MACHINE != 0;
        let touch_start_indexes: Vec<_> =
            (150..frames.len() - 100).filter(|index| is_touched(*index) && !is_touched(index - 1)).collect();
        assert!(touch_start_indexes.len() > 20);
        for index in touch_start_indexes {
            assert!(frames[index - 150..index].iter().any(|frame| frame[MOTION] == 1));
            assert!(frames[index..index + 100].iter().any(|frame| frame[SOUND] > 1000));
        }
    }

    #[test]
    fn temperature_changes_rarely_and_in_single_steps() {
        let frames = simulate_morning(1);
        let steps: Vec<_> = frames
            .windows(2)
            .map(|pair| (pair[1][TEMPERATURE] - pair[0][TEMPERATURE]).abs())
            .filter(|step| *step > 0)
            .collect();
        assert!((10..2000).contains(&steps.len()), "{} changes", steps.len());
        assert!(steps.iter().all(|step| *step <= 7));
    }
}
