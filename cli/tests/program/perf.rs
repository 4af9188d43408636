//! `perf` against a real server.

use serde_json::Value;

use crate::support::{Run, Server};

#[track_caller]
fn verified(server: &Server, args: &str, count: u64) -> Vec<Value> {
    let reports =
        server.client(&format!("perf {args} --count {count} --verify --json")).ends_with(0).json();
    assert!(!reports.is_empty());
    for report in &reports {
        assert!(
            report["ops"] == count && report["errors"] == 0 && report["verified"] == true,
            "{report}"
        );
    }
    reports
}

fn every_size_is_exact(transport: &str, memory: &str) {
    let server = Server::start(&format!("{transport}://"));
    for test in ["pull", "push"] {
        for size in [0, 1, 4097, 1_048_577, 33_554_433] {
            let args = format!("{test} --size {size} --memory {memory} --inflight 2");
            let report = &verified(&server, &args, 3)[0];
            assert!(report["size"] == size && report["transport"] == transport, "{report}");
        }
    }
}

#[test]
fn pool_memory_is_exact_over_tcp() {
    every_size_is_exact("tcp", "pool");
}

#[test]
fn heap_memory_is_exact_over_tcp() {
    every_size_is_exact("tcp", "heap");
}

#[test]
fn file_memory_is_exact_over_tcp() {
    every_size_is_exact("tcp", "file");
}

#[test]
fn pool_memory_is_exact_over_shm() {
    every_size_is_exact("shm", "pool");
}

#[test]
fn heap_memory_is_exact_over_shm() {
    every_size_is_exact("shm", "heap");
}

#[test]
fn file_memory_is_exact_over_shm() {
    every_size_is_exact("shm", "file");
}

#[test]
fn unaligned_offsets_leave_the_guard_bytes_alone() {
    for transport in ["tcp", "shm", "udp", "gni+tcp", "gni+shm"] {
        let server = Server::start(&format!("{transport}://"));
        for (memory, offset) in [("pool", 1), ("heap", 3), ("file", 4099)] {
            for test in ["pull", "push"] {
                let args = format!("{test} --size 3..70001 --memory {memory} --offset {offset}");
                assert_eq!(verified(&server, &args, 2).len(), 16);
            }
        }
    }
}

#[test]
fn offset_in_a_file_may_pass_four_gibibytes() {
    let report = &verified(&Server::start("shm://"), "push --memory file --offset 5GiB", 1)[0];
    assert_eq!(report["offset"], 5_u64 << 30);
}

#[test]
fn large_transfer_is_streamed_through_little_memory() {
    let server = Server::start("shm://");
    server.client("perf pull --memory file --size 256MiB --count 1").ends_with(0);
    assert!(server.peak_memory() < 64 << 20, "{}", server.peak_memory());
}

#[test]
fn more_in_flight_than_the_server_has_buffers_wait_their_turn() {
    verified(&Server::start("shm://"), "push --size 65KiB --inflight 300", 600);
}

#[test]
fn atomics_of_clients_at_once_each_add_up() {
    for transport in ["tcp", "shm", "udp"] {
        let server = Server::start(&format!("{transport}://"));
        std::thread::scope(|scope| {
            scope.spawn(|| verified(&server, "atomic", 100));
            verified(&server, "atomic --inflight 7", 500);
        });
    }
}

#[test]
fn echo_is_exact_with_and_without_spinning() {
    verified(&Server::start("tcp://"), "rate --size 0..100k", 70);
    verified(&Server::start("shm:// --spin"), "latency --spin", 5);
}

#[test]
fn json_has_figures_that_agree_with_each_other() {
    let server = Server::start("shm://");
    for test in ["latency", "rate", "pull", "push"] {
        let args = format!("perf {test} --size 1KiB --count 1001 --json");
        let report = &server.client(&args).ends_with(0).json()[0];
        let figure = |name: &str| report[name].as_f64().unwrap();
        assert_eq!(figure("ops"), 1001.0);
        assert!((figure("ops_per_s") * figure("seconds") - 1001.0).abs() < 1e-3, "{report}");
        assert!(
            (figure("mib_per_s") * 1024.0 / figure("ops_per_s") - 1.0).abs() < 1e-6,
            "{report}"
        );
        assert!(0.0 < figure("p50_us") && figure("p50_us") <= figure("p99_us"), "{report}");
        assert!(figure("mean_us") <= figure("max_us"), "{report}");
        assert!(figure("cpu_us_per_op") > 0.0 && figure("server_cpu_us_per_op") > 0.0, "{report}");
    }
}

#[test]
fn table_has_a_row_for_each_size_of_a_sweep() {
    let out =
        Server::start("tcp://").client("perf pull --size 4KiB..16KiB --count 4").ends_with(0).out;
    let sizes: Vec<_> = out.lines().skip(2).map(|row| row[..12].trim()).collect();
    assert_eq!(sizes, ["4 KiB", "8 KiB", "16 KiB"], "{out}");
}

#[test]
fn buffers_that_cannot_fit_are_an_error() {
    let server = Server::start("shm://");
    for test in ["latency", "pull --memory heap", "push --memory pool"] {
        server.client(&format!("perf {test} --size 900TiB")).ends_with(1).complains("memory");
    }
}

#[test]
fn links_and_threads_share_a_count_against_several_cores() {
    for transport in ["shm", "udp"] {
        let server = Server::start(&format!("{transport}:// --cores 2"));
        for test in ["rate --threads 5", "pull --size 300000", "push --size 300000", "atomic"] {
            let report = &verified(&server, &format!("{test} --links 3 --inflight 4"), 103)[0];
            assert_eq!(report["links"], 3);
        }
        let report = &verified(&server, "rate --links 2 --inflight 4 --work 2ms", 40)[0];
        assert!(report["server_cpu_us_per_op"].as_f64().unwrap() >= 1000.0, "{report}");
        for (args, cause) in [
            ("rate --links 3 --threads 2", "each link needs a thread"),
            ("pull --work 1ms", "latency and rate only"),
            ("rate --work 1h", "at most 50ms"),
        ] {
            server.client(&format!("perf {args}")).ends_with(2).complains(cause);
        }
    }
}
