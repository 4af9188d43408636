//! What the program prints, and how it ends.

use std::fmt::{self, Display};
use std::io::{self, Write};
use std::process::ExitCode;

use petasos::{Error, ErrorKind};
use serde::Serialize;

/// Why a command ended early.
#[derive(Debug)]
pub enum Stop {
    Failed(Error),
    /// Whoever read standard output has seen enough.
    ClosedPipe,
}

pub type Outcome = Result<(), Stop>;

impl<E: Into<Error>> From<E> for Stop {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

/// An error in what the user typed, which ends the program with status 2.
pub fn usage(text: impl Display) -> Error {
    Error::new(ErrorKind::InvalidInput, text)
}

pub fn conclude(outcome: Outcome) -> ExitCode {
    let Err(Stop::Failed(error)) = outcome else { return ExitCode::SUCCESS };
    complain(&error);
    ExitCode::from(if error.kind() == ErrorKind::InvalidInput { 2 } else { 1 })
}

/// Writes a line to standard error, with nothing in it that could drive a terminal.
pub fn complain(text: impl Display) {
    let _ = io::stderr().write_all(format!("petasos: {}\n", harmless(text)).as_bytes());
}

/// Text from elsewhere, with nothing in it that could.
pub fn harmless(text: impl Display) -> String {
    let mut safe = String::new();
    for character in text.to_string().chars() {
        match character {
            '"' | '\'' | '\\' => safe.push(character),
            _ => safe.extend(character.escape_debug()),
        }
    }
    safe
}

/// Writes a line to standard output. Unlike `println!`, it does not panic if that fails.
pub fn line(text: impl Display) -> Outcome {
    writeln!(io::stdout(), "{text}").map_err(|error| match error.kind() {
        io::ErrorKind::BrokenPipe => Stop::ClosedPipe,
        _ => Error::from(error).context("cannot write to standard output").into(),
    })
}

pub fn json(value: &impl Serialize) -> Outcome {
    line(serde_json::to_string(value).map_err(Error::other)?)
}

/// Part of a table's row: each cell right-aligned, after a space.
pub fn cells(cells: impl IntoIterator<Item = impl Display>) -> String {
    cells.into_iter().map(|cell| format!(" {cell:>10}")).collect()
}

/// Displays a number of bytes exactly, in the largest unit that divides it.
pub struct Size(pub u64);

impl Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = if self.0 == 0 { 0 } else { (self.0.trailing_zeros() / 10).min(3) };
        let unit = ["B", "KiB", "MiB", "GiB"][power as usize];
        f.pad(&format!("{} {unit}", self.0 >> (10 * power)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn complaint_cannot_drive_a_terminal() {
        assert_eq!(harmless("a\x1b[2J\n\"é\""), "a\\u{1b}[2J\\n\"é\"");
    }
}
