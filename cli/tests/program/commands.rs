//! `demo`, `ping`, `info` and `doctor`.

use crate::support::{Run, Server, petasos};

#[test]
fn demo_moves_a_file_on_every_transport_that_info_lists_and_leaves_it_unchanged() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let bytes: Vec<_> = (0..=250).collect::<Vec<u8>>().repeat(35_000);
    std::fs::write(&file, &bytes).unwrap();
    let schemes_with = |out: &str, word: &str| -> Vec<String> {
        let rows = out.lines().filter(|row| row.contains(word));
        rows.map(|row| row.split(' ').next().unwrap().into()).collect()
    };
    let demonstrated =
        schemes_with(&petasos("demo").arg(file.path()).ends_with(0).out, " identical");
    assert_eq!(demonstrated[..3], ["shm", "tcp", "udp"]);
    assert_eq!(demonstrated, schemes_with(&petasos("info").ends_with(0).out, " available"));
    assert!(std::fs::read(&file).unwrap() == bytes);
}

#[test]
fn demo_refuses_what_is_not_a_file() {
    petasos("demo /").ends_with(2).complains("not a regular file");
    petasos("demo /no/such/file").ends_with(2).complains("No such file");
}

#[test]
fn ping_takes_the_fastest_of_several_endpoints() {
    let out = Server::start("tcp:// shm://").client("ping --count 3").ends_with(0).out;
    assert!(out.starts_with("connected to shm://"), "{out}");
    assert_eq!(out.matches("reply ").count(), 3, "{out}");
}

#[test]
fn doctor_passes_a_working_server() {
    let report = &Server::start("tcp://").client("doctor --json").ends_with(0).json()[0];
    let findings = report["findings"].as_array().unwrap();
    let status =
        |check: &str| findings.iter().find(|it| it["check"] == check).map(|it| &it["status"]);
    for check in
        ["libfabric", "RDMA devices", "lockable memory", "descriptors", "ptrace policy", "IOMMU"]
    {
        assert!(status(check).is_some(), "no {check} in {report}");
    }
    for step in ["connect", "messages", "pull", "push", "atomics"] {
        assert_eq!(status(step).unwrap(), "ok", "{report}");
    }
}

#[test]
fn doctor_names_the_path_of_each_transfer() {
    for (listen, path) in [
        ("shm://", "64 KiB to 4 MiB one-sidedly"),
        ("tcp://", "to 4 MiB in messages: this transport has no one-sided access"),
    ] {
        let out = Server::start(listen).client("doctor").ends_with(0).out;
        for check in ["pull path: 8 B to 4097 B inside the call", "push path: "] {
            assert!(out.lines().any(|line| line.contains(check) && line.contains(path)), "{out}");
        }
    }
}

#[test]
fn doctor_gives_the_cure_for_a_server_that_has_gone() {
    let addr = Server::start("shm://").addr.clone();
    let out = petasos(&format!("doctor {addr}")).ends_with(1).out;
    assert!(
        out.contains("failed  connect: ") && out.contains("cure: see that \"petasos serve\""),
        "{out}"
    );
}

#[test]
fn log_level_comes_from_the_environment() {
    let server = Server::start("tcp://");
    let mut ping = server.client("ping --count 1");
    assert_eq!(ping.ends_with(0).err, "");
    ping.env("PETASOS_LOG", "DEBUG").ends_with(0).complains("petasos: debug: ");
    ping.env("PETASOS_LOG", "loud").ends_with(2).complains("use off, error");
}
