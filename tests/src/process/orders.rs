//! The child's side: orders come in and answers go out, each as a line of JSON.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use petasos::{Config, Engine, ErrorKind, RemoteAtomics, Result};
use rustix::process::{DumpableBehavior, Pid, Signal, WaitOptions};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::load::{self, Load};
use super::service::{self, ECHO, Service, WHO};
use crate::conformance::atomics::count_under_lock;
use crate::data::pattern;
use crate::rig::is_idle;

/// How a child begins.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Setup {
    /// Where it listens, if it does.
    pub listen: Option<String>,
    /// Its engine's settings.
    pub config: Config,
    /// Whether only its own waits drive the engine.
    pub no_background: bool,
    /// The user that it becomes, which takes root.
    pub user: Option<u32>,
    /// Whether it bars its own user's processes from its memory.
    pub not_dumpable: bool,
}

/// What a child can be told to do. Unless it says otherwise, the answer is a `Result<()>`.
#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    /// Answer with a [`Status`].
    Status,
    /// Let this many calls of [`service::WAIT`] end.
    Release(usize),
    /// Expose this many bytes of the pattern of seed 1, and answer with a `Result<RemoteRead>`.
    Expose(usize),
    /// Make a pool of one buffer of this size, and drop it.
    Pool(usize),
    /// Call all of these at once.
    Greet(Vec<String>),
    /// Do [`load::exercise`] with each of these.
    Exercise(Vec<String>),
    /// Ask this server who we are, and answer with the `Result` of [`WHO`].
    AskWho(String),
    /// Keep these servers busy, with this seed and this pause after each operation.
    Load(Vec<String>, u64, Duration),
    /// End that load.
    Rest,
    /// Do [`count_under_lock`] with this owner's words, this many times.
    Count(String, RemoteAtomics<u64>, u64),
    /// Fork with a call to this server in flight, and drop everything in the copy.
    Fork(String),
    /// Wait until the engine has closed.
    AwaitClosing,
}

/// What a child holds and has done.
#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    /// Whether its tables are empty, but for links, and its pool is full.
    pub idle: bool,
    /// Its links.
    pub links: u64,
    /// The calls that wait or run in it.
    pub serving: u64,
    /// The pieces of transfers in flight.
    pub pieces: u64,
    /// The bytes of requests and replies that it holds.
    pub buffered_bytes: u64,
    /// The pieces that were planned as one-sided, and went in messages.
    pub fallbacks: u64,
    /// The bytes that it has from the allocator.
    pub heap: u64,
    /// The blocks that its Rust code has from the allocator.
    pub blocks: u64,
    /// The calls of [`service::MAKE`] that ran.
    pub made: u64,
    /// How each push of [`service::INSIST`] ended.
    pub insisted: Vec<Result<()>>,
    /// Why the last link to end did.
    pub last_goodbye: Option<String>,
    /// How many operations of its load had each outcome.
    pub tally: BTreeMap<String, u64>,
}

impl Status {
    /// How many operations of its load succeeded.
    pub fn verified(&self) -> u64 {
        self.tally.get(load::VERIFIED).copied().unwrap_or(0)
    }
}

struct Actor {
    kept: Vec<Box<dyn Any>>,
    load: Option<Load>,
    cores: usize,
    service: Arc<Service>,
    engine: Engine,
}

/// The whole life of a child. It ends with its input, and at any panic.
pub fn obey() {
    std::panic::set_hook(Box::new(|panic| {
        eprintln!("child {}: {panic}", std::process::id());
        std::process::abort();
    }));
    // libfabric's sockets in the parent outlive `exec`, and would be kept open and counted here.
    // SAFETY: nothing in this process owns a descriptor yet.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) };
    let mut lines = std::io::stdin().lines().map(Result::unwrap);
    let Some(setup) = lines.next() else { return };
    let actor = Actor::new(serde_json::from_str(&setup).unwrap());
    println!("{}", json!(actor.as_ref().map(|actor| actor.engine.addr().to_string())));
    let Ok(mut actor) = actor else { return };
    for line in lines {
        println!("{}", actor.carry_out(serde_json::from_str(&line).unwrap()));
    }
}

impl Actor {
    fn new(setup: Setup) -> Result<Self> {
        if let Some(user) = setup.user {
            // SAFETY: it takes no pointer.
            assert_eq!(unsafe { libc::setuid(user) }, 0);
        }
        // A change of user resets both of these.
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
        rustix::process::set_dumpable_behavior(match setup.not_dumpable {
            true => DumpableBehavior::NotDumpable,
            false => DumpableBehavior::Dumpable,
        })
        .unwrap();
        let cores = setup.config.cores;
        let builder = Engine::builder().config(setup.config).background(!setup.no_background);
        let builder = setup.listen.iter().fold(builder, |builder, at| builder.listen(at));
        let mut service = None;
        let engine = builder.build_with(|engine| Ok(service = Some(service::serve(engine)?)))?;
        Ok(Self { kept: Vec::new(), load: None, cores, service: service.unwrap(), engine })
    }

    fn carry_out(&mut self, order: Order) -> Value {
        let engine = self.engine.handle();
        let peers = |all: Vec<String>| all.into_iter().map(|addr| engine.peer(addr));
        json!(match order {
            Order::Status => return json!(self.status()),
            Order::Expose(len) => {
                let exposed = engine.expose_read(pattern(1, len));
                let answer = json!(exposed.as_ref().map(|exposed| exposed.handle()));
                self.kept.push(Box::new(exposed));
                return answer;
            }
            Order::AskWho(addr) => {
                return json!(engine.peer(addr).and_then(|peer| Ok(peer.call(WHO, &()).wait()?)));
            }
            Order::Release(count) => Ok(self.service.released.add_permits(count)),
            Order::Pool(size) => engine.pool(1, size).map(drop),
            Order::Greet(all) => {
                let start = |peer: petasos::Peer| peer.call(ECHO, &vec![1].into()).start();
                let calls = peers(all).map(|peer| peer.map(start)).collect::<Vec<_>>();
                calls.into_iter().try_for_each(|call| Ok(assert_eq!(call?.wait()?[..], [1])))
            }
            Order::Exercise(all) => peers(all).try_for_each(|peer| {
                let peer = peer?;
                self.kept.push(Box::new(peer.clone()));
                let exercise = || load::exercise(&engine, &peer);
                // Threads get the cores in turn, and each core has its own link.
                let on_thread = |_| std::thread::scope(|it| it.spawn(exercise).join().unwrap());
                if self.cores == 1 { exercise() } else { (0..self.cores).try_for_each(on_thread) }
            }),
            Order::Load(all, seed, pause) => peers(all).collect::<Result<_>>().map(|peers| {
                self.load = Some(Load::start(engine.clone(), peers, seed, pause));
            }),
            Order::Rest => Ok(self.load.take().into_iter().for_each(Load::end)),
            Order::Count(owner, words, times) => {
                engine.peer(owner).map(|owner| count_under_lock(&owner, &words, times))
            }
            Order::Fork(addr) => self.fork(&addr),
            Order::AwaitClosing => engine.closed().wait(),
        })
    }

    fn status(&self) -> Status {
        let (counters, service) = (self.engine.stats().counters, &self.service);
        // An idle engine would do this within a heartbeat.
        petasos_na::Payload::release_kept();
        // SAFETY: it takes no argument, and locks the arenas that it reads.
        let heap = unsafe { libc::mallinfo2() };
        Status {
            idle: is_idle(&self.engine) && service.pool.available() == service.pool.count(),
            links: counters.links,
            serving: counters.serving,
            pieces: counters.pieces,
            buffered_bytes: counters.buffered_bytes,
            fallbacks: counters.fallbacks,
            heap: (heap.uordblks + heap.hblkhd) as u64,
            blocks: super::blocks::live(),
            made: service.made.load(SeqCst),
            insisted: service.insisted.lock().unwrap().clone(),
            last_goodbye: service.last_goodbye.lock().unwrap().clone(),
            tally: self.load.iter().flat_map(|load| load.tally.lock().unwrap().clone()).collect(),
        }
    }

    fn fork(&mut self, addr: &str) -> Result<()> {
        let (engine, bytes) = (&self.engine, pattern(1, 100).into());
        let (peer, exposed) = (engine.peer(addr)?, engine.expose_write(vec![7; 100_000])?);
        load::exercise(engine, &peer)?;
        let (link, call) = (peer.info().unwrap().id(), peer.call(ECHO, &bytes).start());
        // SAFETY: the copy takes only the allocator's locks, which the C library resets.
        let Some(copy) = Pid::from_raw(unsafe { libc::fork() }) else {
            rustix::process::set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
            let misuse = Some(ErrorKind::WrongContext);
            assert_eq!(peer.call(ECHO, &bytes).wait().unwrap_err().kind(), misuse);
            assert_eq!(engine.expose_read(vec![1]).err().map(|error| error.kind()), misuse);
            drop((call, exposed, peer));
            // SAFETY: the process ends before anything could use `self` again.
            unsafe { std::ptr::drop_in_place(self) };
            std::process::exit(0);
        };
        let (_, ending) =
            rustix::process::waitpid(Some(copy), WaitOptions::empty()).unwrap().unwrap();
        assert_eq!(ending.exit_status(), Some(0), "{ending:?}");
        assert_eq!((call.wait()?, exposed.reclaim().wait()?), (bytes, vec![7; 100_000]));
        load::exercise(engine, &peer)?;
        Ok(assert_eq!(peer.info().unwrap().id(), link))
    }
}
