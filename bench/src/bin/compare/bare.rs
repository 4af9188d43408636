//! The mechanisms beneath any library, between two processes: the floor for each kind of work.
//!
//! The ping-pongs spin and carry 8 bytes. The others move [`Work::PULL`]'s 16 buffers of 1 MiB in
//! turn, each into a buffer of its own.

use std::hint::{black_box, spin_loop};
use std::io::{self, ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicU64, Ordering};

use clap::{Subcommand, ValueEnum};
use petasos_bench::Result;
use petasos_bench::service::until_input_closes;

use crate::mapping;
use crate::work::{Work, time};

const BUFFERS: usize = Work::PULL.inflight as usize;
const SIZE: usize = Work::PULL.size as usize;

#[derive(Clone, Copy, ValueEnum)]
pub enum Mechanism {
    CacheLine,
    TcpPingPong,
    TcpStream,
    /// Out of a mapping of the other process's memory.
    Memcpy,
    #[value(name = "process_vm_readv")]
    ProcessVmReadv,
}

#[derive(Subcommand)]
pub enum Role {
    Serve { mechanism: Mechanism },
    Measure { mechanism: Mechanism, addr: String, count: u64 },
}

impl Role {
    pub fn play(self) -> Result<()> {
        match self {
            Self::Serve { mechanism } => mechanism.serve(),
            Self::Measure { mechanism, addr, count } => mechanism.measure(&addr, count),
        }
    }
}

impl Mechanism {
    pub fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
    }

    fn serve(self) -> Result<()> {
        let buffers = buffers();
        match self {
            Self::CacheLine => {
                let path = mapping::share(&[0; 8])?;
                let word = &mapping::map(&path)?[0];
                println!("{path}");
                loop {
                    wait_for(word, 1);
                    word.store(0, Ordering::Release);
                }
            }
            Self::TcpPingPong => {
                let mut socket = spinning(accept()?)?;
                while receive(&mut socket).and_then(|bytes| socket.write_all(&bytes)).is_ok() {}
            }
            Self::TcpStream => {
                let mut socket = accept()?;
                let _ = buffers.chunks(SIZE).cycle().try_for_each(|it| socket.write_all(it));
            }
            Self::Memcpy => println!("{}", mapping::share(&buffers)?),
            Self::ProcessVmReadv => {
                mapping::allow_reading();
                println!("{}:{}", std::process::id(), buffers.as_ptr().expose_provenance());
            }
        }
        until_input_closes();
        black_box(buffers);
        Ok(())
    }

    fn measure(self, addr: &str, count: u64) -> Result<()> {
        match self {
            Self::CacheLine => {
                let word = &mapping::map(addr)?[0];
                time_each(count, || {
                    word.store(1, Ordering::Release);
                    wait_for(word, 0);
                    Ok(())
                })
            }
            Self::TcpPingPong => {
                let mut socket = spinning(TcpStream::connect(addr)?)?;
                time_each(count, || {
                    socket.write_all(&[0; 8])?;
                    receive(&mut socket).map(drop)
                })
            }
            Self::TcpStream => {
                let mut socket = TcpStream::connect(addr)?;
                time_copies(count, |_, into| socket.read_exact(into))
            }
            Self::Memcpy => {
                let words = mapping::map(addr)?;
                time_copies(count, |offset, into| {
                    mapping::copy(&words[offset / size_of::<u64>()..], into);
                    Ok(())
                })
            }
            Self::ProcessVmReadv => {
                let (pid, start) = addr.split_once(':').ok_or("the address has no colon")?;
                let (pid, start): (i32, usize) = (pid.parse()?, start.parse()?);
                time_copies(count, |offset, into| mapping::read(pid, start + offset, into))
            }
        }
    }
}

/// Not zeros, which would all be one page until written.
fn buffers() -> Vec<u8> {
    vec![1; BUFFERS * SIZE]
}

fn time_each(count: u64, mut operation: impl FnMut() -> io::Result<()>) -> Result<()> {
    time(count, |count| Ok((0..count).try_for_each(|_| operation())?))
}

/// `copy` fills a buffer from the given offset in the other process's buffers.
fn time_copies(count: u64, mut copy: impl FnMut(usize, &mut [u8]) -> io::Result<()>) -> Result<()> {
    let (mut buffers, mut offset) = (buffers(), 0);
    time_each(count, || {
        offset = (offset + SIZE) % buffers.len();
        copy(offset, black_box(&mut buffers[offset..][..SIZE]))
    })
}

fn wait_for(word: &AtomicU64, value: u64) {
    while word.load(Ordering::Acquire) != value {
        spin_loop();
    }
}

fn accept() -> io::Result<TcpStream> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    println!("{}", listener.local_addr()?);
    Ok(listener.accept()?.0)
}

fn spinning(socket: TcpStream) -> io::Result<TcpStream> {
    socket.set_nodelay(true)?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}

/// Loopback never splits so small a write, so a read finds all of it or none.
fn receive(socket: &mut TcpStream) -> io::Result<[u8; 8]> {
    let mut bytes = [0; 8];
    loop {
        match socket.read_exact(&mut bytes) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            result => return result.map(|()| bytes),
        }
    }
}
