//! What people type and save: arguments, address files and config files.

use std::fs;
use std::process::Stdio;

use crate::support::{Run, Server, petasos};

#[test]
fn usage_errors_end_with_status_2_and_name_the_cause() {
    for (args, cause) in [
        ("", "Usage"),
        ("prf", "'perf'"),
        ("serve", "<ADDR>"),
        ("serve tpc://", "did you mean tcp://"),
        ("ping tpc://127.0.0.1:1", "did you mean tcp://"),
        ("ping @", "needs a file's name"),
        ("doctor tpc://127.0.0.1:1", "did you mean tcp://"),
        ("ping shm://unused --count 0", "--count"),
        ("ping shm://unused --timeout 5", "unit"),
        ("ping shm://unused --timeout 0s", "at least 1ms"),
        ("ping shm://unused --config /no/such/file", "config file /no/such/file"),
        ("perf pul shm://unused", "'pull'"),
        ("perf pull shm://unused --size 4parsecs", "the unit must be"),
        ("perf pull shm://unused --size 2M..1M", "smaller size first"),
        ("perf pull shm://unused --inflight 0", "--inflight"),
        ("perf pull shm://unused --offset 18446744073709551615", "too large"),
        ("perf rate shm://unused --memory file", "pull and push only"),
        ("perf atomic shm://unused --size 16", "8 bytes"),
    ] {
        petasos(args).ends_with(2).complains(cause);
    }
}

#[test]
fn address_and_size_may_have_capitals_and_spaces() {
    let server = Server::start("TCP://");
    let target = format!(" {} ", server.addr.to_uppercase());
    let mut perf = petasos("perf pull --count 1 --json");
    assert_eq!(perf.args([&target, "--size", "1 mib"]).ends_with(0).json()[0]["size"], 1 << 20);
}

#[test]
fn client_waits_for_the_address_file() {
    let folder = tempfile::tempdir().unwrap();
    let mut ping = petasos("ping @addr --timeout 10ms");
    ping.current_dir(&folder).ends_with(1).complains("has the server started?");

    let mut early =
        petasos("ping @addr").current_dir(&folder).stdout(Stdio::null()).spawn().unwrap();
    let server = Server::spawn(petasos("serve tcp:// --addr-file addr").current_dir(&folder));
    assert!(early.wait().unwrap().success());
    assert_eq!(fs::read_to_string(folder.path().join("addr")).unwrap().trim(), server.addr);
}

#[test]
fn config_file_saved_on_windows_sets_the_servers_limits() {
    let folder = tempfile::tempdir().unwrap();
    let text = "\u{feff}# small\r\n\r\n[limits]\r\nmax_message_size = \"16 KiB\"\r\n";
    fs::write(folder.path().join("a.toml"), text).unwrap();
    let server = Server::spawn(petasos("serve tcp:// --config a.toml").current_dir(&folder));
    server.client("perf latency --count 1 --size 8KiB").ends_with(0);
    server.client("perf latency --count 1 --size 64KiB").ends_with(1).complains("limit of 16 KiB");
}

#[test]
fn mistyped_key_gets_a_suggestion() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("a.toml"), "[limits]\nmax_cals = 5\n").unwrap();
    let ended = petasos("serve tcp:// --config a.toml").current_dir(&folder).ends_with(2);
    ended.complains("a.toml: line 2: unknown key `max_cals`; did you mean `max_calls`?");
}

#[test]
fn client_finds_the_secret_beside_its_config_file() {
    let folder = tempfile::tempdir().unwrap();
    let config = folder.path().join("a.toml");
    fs::write(&config, "secret_file = \"secret\"").unwrap();
    fs::write(folder.path().join("secret"), "sixteen bytes or more").unwrap();
    let server = Server::spawn(petasos("serve tcp:// --config a.toml").current_dir(&folder));
    server.client("ping").ends_with(1).complains("secret");
    server.client("ping").arg("--config").arg(&config).ends_with(0);
}

#[test]
fn manual_shows_every_setting_with_its_default() {
    let page = include_str!("../../../docs/reference/configuration.md");
    let shown = page.split("```toml").nth(1).unwrap().split("```").next().unwrap();
    assert_eq!(toml::from_str::<petasos::Config>(shown).unwrap(), petasos::Config::default());
    // Settings that are unset by default stand in comments.
    let all = shown.replace("\n# ", "\n");
    let config: petasos::Config = toml::from_str(&all).unwrap();
    let keys = |value: &serde_json::Value| value.to_string().matches("\":").count();
    assert_eq!(keys(&toml::from_str(&all).unwrap()), keys(&serde_json::json!(config)));
}
