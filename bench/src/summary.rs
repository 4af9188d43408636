//! Repeated measurements, and how they are printed.

use std::fmt;
use std::process::ExitCode;

/// Measurements of one thing. They print as their median, with their range in brackets.
#[derive(Debug)]
pub struct Samples {
    sorted: Vec<f64>,
}

impl Samples {
    /// The value that this share of them does not exceed, or NaN if there are none.
    pub fn quantile(&self, share: f64) -> f64 {
        let rank = (share * self.sorted.len() as f64).ceil() as usize;
        self.sorted.get(rank.saturating_sub(1)).copied().unwrap_or(f64::NAN)
    }

    /// The middle one, or the mean of the middle two.
    pub fn median(&self) -> f64 {
        let upper = self.sorted.get(self.sorted.len() / 2);
        upper.map_or(f64::NAN, |upper| upper.midpoint(self.quantile(0.5)))
    }
}

impl FromIterator<f64> for Samples {
    fn from_iter<I: IntoIterator<Item = f64>>(values: I) -> Self {
        let mut sorted: Vec<_> = values.into_iter().collect();
        sorted.sort_by(f64::total_cmp);
        Self { sorted }
    }
}

impl fmt::Display for Samples {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [median, least, most] =
            [self.median(), self.quantile(0.0), self.quantile(1.0)].map(rounded);
        write!(f, "{median} [{least}–{most}]")
    }
}

/// A number with three significant digits, or more where they come before the point.
pub fn rounded(value: f64) -> String {
    let decimals = if value > 0.0 { (2.0 - value.log10().floor()).clamp(0.0, 4.0) } else { 0.0 };
    format!("{value:.*}", decimals as usize)
}

/// A power of two, as a size.
pub fn size(bytes: u64) -> String {
    let unit = (bytes.max(1).ilog2() / 10).min(3);
    format!("{} {}", bytes >> (10 * unit), ["B", "KiB", "MiB", "GiB"][unit as usize])
}

/// Begins a Markdown table.
pub fn heading(titles: &[&str]) {
    println!("\n| {} |\n|{}", titles.join(" | "), "---|".repeat(titles.len()));
}

/// The targets that were missed.
#[derive(Debug, Default)]
pub struct Misses(Vec<String>);

impl Misses {
    /// Notes whether a target holds, and returns the word for that.
    pub fn judge(&mut self, holds: bool, what: impl fmt::Display) -> &'static str {
        if holds {
            return "yes";
        }
        self.0.push(what.to_string());
        "**no**"
    }

    /// Lists them. If there are any, the benchmark fails.
    pub fn conclude(self) -> ExitCode {
        if self.0.is_empty() {
            println!("\nEvery target that was measured holds.");
            return ExitCode::SUCCESS;
        }
        println!("\nMissed:\n- {}", self.0.join("\n- "));
        ExitCode::FAILURE
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn samples_print_as_median_and_range() {
        let text = |values: &[f64]| values.iter().copied().collect::<Samples>().to_string();
        assert_eq!(text(&[12_345.6, 0.25, 2.0]), "2.00 [0.250–12346]");
        assert_eq!(text(&[40.0, 10.0, 20.0, 30.0]), "25.0 [10.0–40.0]");
    }
}
