//! What the cores' threads do with their CPUs, and what is said of a handler that keeps one.

use std::fmt::{Debug, Write};
use std::sync::Mutex;
use std::time::Duration;
use std::{fs, thread};

use petasos::{Engine, Rpc};
use petasos_tests::rig::{alone, until};
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

use crate::{Cluster, allowed_cpus};

/// How many of this process's progress threads sleep in the kernel, on their descriptors.
fn sleeping_cores() -> usize {
    let tasks = fs::read_dir("/proc/self/task").unwrap().map(|task| task.unwrap().path());
    let sleeps = |task: &std::path::PathBuf| {
        let [name, call] = ["comm", "syscall"].map(|it| fs::read_to_string(task.join(it)));
        let poll = format!("{} ", libc::SYS_ppoll);
        name.is_ok_and(|it| it.starts_with("petasos-prog"))
            && call.is_ok_and(|it| it.starts_with(&poll))
    };
    tasks.filter(sleeps).count()
}

#[test]
fn more_cores_than_cpus_sleep_though_told_to_spin() {
    alone(|| {
        let cpus = allowed_cpus()[..1].to_vec();
        let cluster = Cluster::new("shm://", |config| (config.spin, config.cpus) = (true, cpus));
        let Cluster { server: _server, .. } = { cluster };
        let clock = Engine::builder().background(false).build().unwrap();
        until(&clock, || sleeping_cores() == crate::CORES);
    });
}

static WARNINGS: Mutex<Vec<String>> = Mutex::new(Vec::new());

struct Recorder;

impl Subscriber for Recorder {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        *metadata.level() == Level::WARN
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = String::new();
        event.record(&mut |field: &tracing::field::Field, value: &dyn Debug| {
            write!(line, " {field}={value:?}").unwrap();
        });
        WARNINGS.lock().unwrap().push(line);
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
}

#[test]
fn handler_that_blocks_is_logged_once_with_its_name_its_time_and_the_cure() {
    const NAP: Rpc<(), ()> = Rpc::new("test.nap");
    alone(|| {
        tracing::subscriber::set_global_default(Recorder).unwrap();
        let cluster = Cluster::new("shm://", |_| {});
        let nap = async |_, ()| Ok(thread::sleep(Duration::from_millis(120)));
        cluster.server.register(NAP, nap).unwrap();
        cluster.peers.iter().for_each(|peer| peer.call(NAP, &()).wait().unwrap());
        assert!(cluster.server.stats().counters.handlers_blocked >= 3);
        drop(cluster);
        let mut lines = WARNINGS.lock().unwrap();
        lines.retain(|line| line.contains("test.nap"));
        let [line] = &lines[..] else { panic!("{lines:?}") };
        let time = line.split_once(" time=").unwrap().1;
        let time = time.strip_suffix("ms").map_or_else(
            || 1e3 * time.trim_end_matches('s').parse::<f64>().unwrap(),
            |millis| millis.parse().unwrap(),
        );
        assert!(time >= 100.0 && line.contains("use register_blocking"), "{line}");
    });
}
