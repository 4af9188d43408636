//! Reading an engine's settings from a TOML file.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use petasos::{Config, Result};

use crate::output::usage;

const MAX_SIZE: u64 = 1 << 20;

pub fn read(path: &Path) -> Result<Config> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_SIZE + 1).read_to_end(&mut bytes));
    let parsed = read.map_err(|error| error.to_string()).and_then(|_| parse(&bytes));
    let mut config =
        parsed.map_err(|cause| usage(format!("config file {}: {cause}", path.display())))?;
    // The file means the same wherever the program is started.
    config.secret_file = config.secret_file.map(|secret| path.with_file_name("").join(secret));
    Ok(config)
}

fn parse(bytes: &[u8]) -> Result<Config, String> {
    if bytes.len() as u64 > MAX_SIZE {
        return Err("it is too large to be one".into());
    }
    let text = str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    let text = text.ok_or("it is not UTF-8 text; save it as UTF-8")?;
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    toml::from_str(&text).map_err(|error| {
        let cause = suggestion(error.message()).unwrap_or_else(|| error.message().into());
        match error.span().and_then(|span| text.get(..span.start)) {
            Some(before) => format!("line {}: {cause}", before.split('\n').count()),
            None => cause,
        }
    })
}

/// Serde words it as "unknown field `typed`, expected one of `a`, `b`", and the same for variants.
fn suggestion(message: &str) -> Option<String> {
    let mut names = message.strip_prefix("unknown ")?.split('`').skip(1).step_by(2);
    let typed = names.next()?;
    let distance = |name| strsim::damerau_levenshtein(&typed.to_lowercase(), name);
    let (distance, closest) = names.map(|name| (distance(name), name)).min()?;
    let what = if message.starts_with("unknown field") { "key" } else { "value" };
    (distance <= 1 + closest.len() / 4)
        .then(|| format!("unknown {what} `{typed}`; did you mean `{closest}`?"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn file_is_read_however_it_was_saved() {
        let clean = "# tuned\nspin = true\n\n[limits]\nmax_message_size = \"1 MiB\"\n";
        let expected = parse(clean.as_bytes()).unwrap();
        assert!(expected.spin && expected.limits.max_message_size == 1 << 20);
        for ending in ["\r\n", "\r"] {
            let text = format!("\u{feff}{}", clean.replace('\n', ending));
            assert_eq!(parse(text.as_bytes()).unwrap(), expected);
        }
    }

    #[test]
    fn mistake_is_named_with_its_line() {
        for (text, cause) in [
            (
                &b"\n[limits]\ntimout = \"1s\""[..],
                "line 3: unknown key `timout`; did you mean `timeout`?",
            ),
            (b"[Limits]", "did you mean `limits`?"),
            (
                b"bulk.pull_method = \"mesages\"",
                "unknown value `mesages`; did you mean `messages`?",
            ),
            (b"colour = 1", "expected one of `spin`"),
            (b"spin_time = 5", "a duration with a unit"),
            (b"\xff\xfes\0p\0", "save it as UTF-8"),
        ] {
            let error = parse(text).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }
}
