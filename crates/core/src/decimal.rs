//! Lossless conversion of values to integers. Sensors report short decimals, which compress far better as
//! scaled integers than as floating-point numbers.

use serde::{Deserialize, Serialize};

use crate::encoding::CorruptData;

const POWERS_OF_TEN: [f64; 10] = [1.0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9];

/// The mapping between the values of a column and its integers. The variant order is part of the storage format.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Scale {
    /// The integer is the bit pattern of an IEEE 754 double.
    Bits,
    /// The value is the integer divided by 10 to this power.
    Decimals(u8),
}

impl Scale {
    /// Returns the scale with the fewest decimals that represents all `values` exactly, or else `Bits`.
    pub fn from_values(values: impl Iterator<Item = f64> + Clone) -> Scale {
        let is_lossless = |scale: &Scale| {
            values.clone().all(|value| scale.to_value(scale.to_integer(value)).to_bits() == value.to_bits())
        };
        (0..POWERS_OF_TEN.len() as u8).map(Scale::Decimals).find(is_lossless).unwrap_or(Scale::Bits)
    }

    /// Checks a deserialized scale, so that the conversions cannot panic.
    #[inline]
    pub fn validate(self) -> Result<Scale, CorruptData> {
        match self {
            Scale::Decimals(decimals) if usize::from(decimals) >= POWERS_OF_TEN.len() => {
                let max_decimals = POWERS_OF_TEN.len() - 1;
                Err(CorruptData::new(format!(
                    "value scale has {decimals} decimals, but the maximum is {max_decimals}"
                )))
            }
            valid => Ok(valid),
        }
    }

    #[inline]
    pub fn to_integer(self, value: f64) -> i64 {
        match self {
            Scale::Bits => value.to_bits() as i64,
            Scale::Decimals(decimals) => {
                (value * POWERS_OF_TEN[usize::from(decimals)] + 0.5_f64.copysign(value)) as i64
            }
        }
    }

    #[inline]
    pub fn to_value(self, integer: i64) -> f64 {
        match self {
            Scale::Bits => f64::from_bits(integer as u64),
            Scale::Decimals(0) => integer as f64,
            Scale::Decimals(decimals) => integer as f64 / POWERS_OF_TEN[usize::from(decimals)],
        }
    }
}
