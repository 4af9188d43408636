//! tarpc, with bincode. Its server spawns no task for a call, which spares it that cost.

use futures::StreamExt;
use tarpc::serde_transport::Transport;
use tarpc::server::{BaseChannel, Channel};
use tarpc::tokio_serde::formats::Bincode;
use tarpc::{client, context};
use tokio::net::{TcpListener, TcpStream};

use crate::{Echo, LISTEN, Result};

#[tarpc::service]
pub trait Mirror {
    async fn reflect(value: u64) -> u64;
}

#[derive(Clone)]
struct Server;

impl Mirror for Server {
    async fn reflect(self, _: context::Context, value: u64) -> u64 {
        value
    }
}

pub async fn serve() -> Result<()> {
    let listener = TcpListener::bind(LISTEN).await?;
    println!("{}", listener.local_addr()?);
    let (socket, _) = listener.accept().await?;
    socket.set_nodelay(true)?;
    let channel = BaseChannel::with_defaults(Transport::from((socket, Bincode::default())));
    let calls = channel.execute(Server.serve()).for_each_concurrent(None, |call| call);
    Ok(tokio::spawn(calls).await?)
}

pub async fn connect(addr: &str) -> Result<MirrorClient> {
    let socket = TcpStream::connect(addr).await?;
    socket.set_nodelay(true)?;
    let transport = Transport::from((socket, Bincode::default()));
    Ok(MirrorClient::new(client::Config::default(), transport).spawn())
}

impl Echo for MirrorClient {
    async fn echo(&mut self, value: u64) -> Result<u64> {
        Ok(self.reflect(context::current(), value).await?)
    }
}
