//! The one page of HTTP that Prometheus asks for.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use petasos_na::fork::{Birthplace, ParentOnly};
use petasos_na::{Error, Result};
use rustix::net::{Shutdown, shutdown};

use crate::engine::EngineHandle;

/// How many clients are served at once, and how long each may take.
const THREADS: usize = 4;
const PATIENCE: Duration = Duration::from_secs(2);
/// The pause after a failure to accept, as for want of descriptors.
const PAUSE: Duration = Duration::from_millis(100);

/// Serves an engine's metrics at `/metrics` until it is dropped, to anyone who can reach its port.
#[derive(Debug)]
#[must_use = "dropping an exporter stops it"]
pub struct Exporter {
    listener: Arc<ParentOnly<TcpListener>>,
    addr: SocketAddr,
    threads: Vec<JoinHandle<()>>,
    birthplace: Birthplace,
}

impl Exporter {
    /// Listens at `HOST:PORT`. Port 0 picks a free one.
    pub fn start(engine: &EngineHandle, at: &str) -> Result<Self> {
        Self::bind(engine, at).map_err(|error| {
            Error::from(error).context(format_args!("cannot serve metrics at {at:?}"))
        })
    }

    fn bind(engine: &EngineHandle, at: &str) -> io::Result<Self> {
        let choices: Vec<_> = at.trim().to_socket_addrs()?.collect();
        let listener = Arc::new(ParentOnly::open(|| TcpListener::bind(&*choices))?);
        let (addr, birthplace) = (listener.local_addr()?, Birthplace::here());
        let mut exporter = Self { listener, addr, threads: Vec::new(), birthplace };
        for _ in 0..THREADS {
            let (listener, engine) = (exporter.listener.clone(), engine.clone());
            let builder = thread::Builder::new().name("petasos-metrics".into());
            exporter.threads.push(builder.spawn(move || serve(&listener, &engine))?);
        }
        Ok(exporter)
    }

    /// Where it listens.
    pub fn addr(&self) -> SocketAddr {
        self.addr
    }
}

impl Drop for Exporter {
    fn drop(&mut self) {
        if !self.birthplace.is_here() {
            return std::mem::forget(std::mem::take(&mut self.threads));
        }
        let _ = shutdown(&*self.listener, Shutdown::Read);
        self.threads.drain(..).for_each(|thread| _ = thread.join());
    }
}

fn serve(listener: &TcpListener, engine: &EngineHandle) {
    loop {
        match listener.accept() {
            Ok((stream, _)) => {
                _ = answer(Client { stream, deadline: Instant::now() + PATIENCE }, engine)
            }
            // The listener has been shut down.
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => return,
            Err(_) => thread::sleep(PAUSE),
        }
    }
}

fn answer(mut client: Client, engine: &EngineHandle) -> io::Result<()> {
    let (mut bytes, mut len) = ([0; 8192], 0);
    let (status, page) = loop {
        let added = client.stream()?.read(&mut bytes[len..])?;
        len += added;
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut request = httparse::Request::new(&mut headers);
        let parsed = request.parse(&bytes[..len]);
        let path = request.path.and_then(|path| path.split('?').next());
        break match (parsed, request.method, path) {
            (Ok(httparse::Status::Partial), ..) if added > 0 => continue,
            (Ok(httparse::Status::Complete(_)), Some("GET"), Some("/metrics")) => {
                ("200 OK", super::render(engine)?)
            }
            (Ok(httparse::Status::Complete(_)), ..) => {
                ("404 Not Found", "try GET /metrics\n".into())
            }
            _ => ("400 Bad Request", String::new()),
        };
    };
    let (kind, len) = (prometheus::TEXT_FORMAT, page.len());
    let reply = format!(
        "HTTP/1.1 {status}\r\nContent-Type: {kind}\r\nContent-Length: {len}\r\nConnection: close\r\n\r\n{page}"
    );
    let mut rest = reply.as_bytes();
    while !rest.is_empty() {
        rest = &rest[client.stream()?.write(rest)?..];
    }
    Ok(())
}

struct Client {
    stream: TcpStream,
    deadline: Instant,
}

impl Client {
    /// Its stream, for one read or write. Once no time is left, setting that fails.
    fn stream(&mut self) -> io::Result<&mut TcpStream> {
        let left = Some(self.deadline.saturating_duration_since(Instant::now()));
        self.stream.set_read_timeout(left)?;
        self.stream.set_write_timeout(left)?;
        Ok(&mut self.stream)
    }
}
