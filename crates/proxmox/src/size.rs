//! Sizes in Proxmox's notation, whose units are binary.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::InvalidValue;

const UNITS: [(char, u64); 4] = [('T', 1 << 40), ('G', 1 << 30), ('M', 1 << 20), ('K', 1 << 10)];

/// A number of bytes. Reads `50G`, `50Gi`, `1.5T` or plain bytes, and prints without rounding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ByteSize(pub u64);

impl ByteSize {
    pub const fn mib(count: u32) -> Self {
        Self((count as u64) << 20)
    }

    pub const fn gib(count: u32) -> Self {
        Self((count as u64) << 30)
    }

    /// Whether the two differ by less than storages round a disk up.
    pub fn is_about(self, other: Self) -> bool {
        self.0.abs_diff(other.0) < Self::mib(64).0
    }

    pub fn saturating_add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl FromStr for ByteSize {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let invalid = || InvalidValue::new(text, "a size such as 50G");
        let (number, unit) = text
            .split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
        let unit =
            unit.strip_prefix(' ').filter(|it| !it.is_empty()).unwrap_or(unit).to_ascii_uppercase();
        let mut unit = unit.chars();
        let factor = match (unit.next(), unit.as_str()) {
            (None, _) => 1,
            (Some(letter), "" | "I" | "B" | "IB") => {
                UNITS.iter().find(|(name, _)| *name == letter).ok_or_else(invalid)?.1
            }
            _ => return Err(invalid()),
        };
        let bytes = (number.parse::<f64>().map_err(|_| invalid())? * factor as f64).ceil();
        // Beyond 2^53 a float no longer holds every whole number; no disk is that large.
        if bytes <= (1u64 << 53) as f64 { Ok(Self(bytes as u64)) } else { Err(invalid()) }
    }
}

impl fmt::Display for ByteSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match UNITS.iter().find(|(_, factor)| self.0 > 0 && self.0.is_multiple_of(*factor)) {
            Some((unit, factor)) => write!(f, "{}{unit}", self.0 / factor),
            None => self.0.fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn units_are_binary() {
        for text in ["50G", "50g", "50 GB", "50Gi", "50GiB", "51200M", "53687091200"] {
            assert_eq!(text.parse(), Ok(ByteSize::gib(50)), "{text}");
        }
        assert_eq!("2.5G".parse(), Ok(ByteSize::mib(2560)));
        for text in ["", "G", "-1G", "5X", "1.2.3G", "50G ", "99999999T"] {
            assert!(text.parse::<ByteSize>().is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn printing_loses_nothing(count in 0..1u64 << 20, shift in 0..33) {
            let size = ByteSize(count << shift);
            prop_assert_eq!(size.to_string().parse(), Ok(size));
        }
    }
}
