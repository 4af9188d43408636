//! Sizes and durations as people write and read them.

use std::fmt;

use crate::error::{Error, ErrorKind, Result, printable};

/// Reads a size such as `4096`, `4k`, `1.5 MiB` or `1MB`, in either case.
///
/// `k`, `M`, `G` and `T`, alone or with `iB`, are powers of 1024; with `B` they are powers of 1000.
///
/// ```
/// # use petasos_na::parse_size;
/// assert_eq!(parse_size("4k")?, 4096);
/// assert_eq!(parse_size("1 MB")?, 1_000_000);
/// # Ok::<(), petasos_na::Error>(())
/// ```
pub fn parse_size(text: &str) -> Result<u64> {
    let invalid = |reason| {
        let text = printable(text.as_bytes());
        Error::new(ErrorKind::InvalidInput, format!("\"{text}\" is not a size: {reason}"))
    };
    let tidy = text.trim().replace('_', "").to_ascii_lowercase();
    let (number, unit) = tidy.split_at(tidy.find(char::is_alphabetic).unwrap_or(tidy.len()));
    let power = unit.chars().next().and_then(|letter| "kmgt".find(letter));
    let scale = match (power, unit) {
        (None, "" | "b" | "byte" | "bytes") => 1,
        (Some(power), _) if matches!(&unit[1..], "" | "i" | "ib") => 1024u128.pow(power as u32 + 1),
        (Some(power), _) if &unit[1..] == "b" => 1000u128.pow(power as u32 + 1),
        _ => return Err(invalid("the unit must be B, KiB, MiB, GiB, TiB, kB, MB, GB or TB")),
    };
    let (whole, fraction) = number.trim_end().split_once('.').unwrap_or((number.trim_end(), ""));
    let digits = format!("{whole}{fraction}").parse::<u64>();
    let digits = digits.map_err(|_| invalid("write a number and a unit, as in 4096 or 1.5MiB"))?;
    let (scaled, divisor) = (u128::from(digits) * scale, 10u128.pow(fraction.len().min(38) as u32));
    if scaled % divisor != 0 || (scale == 1 && !fraction.is_empty()) {
        return Err(invalid("it is not a whole number of bytes"));
    }
    u64::try_from(scaled / divisor).map_err(|_| invalid("it is too large"))
}

/// Displays a number of bytes in the largest unit that divides it.
#[derive(Clone, Copy, Debug)]
pub struct Size(pub u64);

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (shift, unit) in [(30, "GiB"), (20, "MiB"), (10, "KiB")] {
            if self.0 != 0 && self.0.trailing_zeros() >= shift {
                return write!(f, "{} {unit}", self.0 >> shift);
            }
        }
        write!(f, "{} B", self.0)
    }
}

/// For `#[serde(with)]`: a size, as a number of bytes or as text.
pub mod size {
    use serde::de::{Deserializer, Error, Unexpected, Visitor};

    /// Writes the size as text.
    pub fn serialize<S: serde::Serializer>(size: &u64, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&super::Size(*size))
    }

    /// Reads either form.
    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u64, D::Error> {
        if deserializer.is_human_readable() {
            deserializer.deserialize_any(SizeVisitor)
        } else {
            deserializer.deserialize_str(SizeVisitor)
        }
    }

    struct SizeVisitor;

    impl Visitor<'_> for SizeVisitor {
        type Value = u64;

        fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.write_str("a size such as 4096 or \"1 MiB\"")
        }

        fn visit_u64<E: Error>(self, size: u64) -> Result<u64, E> {
            Ok(size)
        }

        fn visit_i64<E: Error>(self, size: i64) -> Result<u64, E> {
            size.try_into().map_err(|_| E::invalid_value(Unexpected::Signed(size), &self))
        }

        fn visit_str<E: Error>(self, text: &str) -> Result<u64, E> {
            super::parse_size(text).map_err(E::custom)
        }
    }
}

/// For `#[serde(with)]`: a duration, as text with a unit.
pub mod duration {
    use std::time::Duration;

    use serde::de::{Deserializer, Error, Visitor};

    /// Writes the duration as text.
    pub fn serialize<S: serde::Serializer>(time: &Duration, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(&humantime::format_duration(*time))
    }

    /// Reads text such as `30s` or `1m 30s`.
    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
        deserializer.deserialize_str(DurationVisitor)
    }

    struct DurationVisitor;

    impl Visitor<'_> for DurationVisitor {
        type Value = Duration;

        fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.write_str("a duration with a unit, such as \"30s\" or \"100ms\"")
        }

        fn visit_str<E: Error>(self, text: &str) -> Result<Duration, E> {
            humantime::parse_duration(text.trim()).map_err(E::custom)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for (text, size) in [
            ("4096", 4096),
            (" 4K ", 4096),
            ("4kib", 4096),
            ("1 MiB", 1 << 20),
            ("1MB", 1_000_000),
            ("1.5g", 3 << 29),
            ("1_000 bytes", 1000),
            ("0", 0),
        ] {
            assert_eq!(parse_size(text).unwrap(), size, "{text}");
            assert_eq!(parse_size(&Size(size).to_string()).unwrap(), size);
        }
    }

    #[test]
    fn bad_sizes_name_the_cause() {
        for (text, cause) in [
            ("", "a number and a unit"),
            ("-1", "a number and a unit"),
            ("4,096", "a number and a unit"),
            ("1.000", "whole number"),
            ("0.3k", "whole number"),
            ("4 parsecs", "the unit must be"),
            ("4ké", "the unit must be"),
            ("99999999T", "too large"),
        ] {
            let error = parse_size(text).unwrap_err().to_string();
            assert!(error.contains(cause), "{text}: {error}");
        }
    }
}
