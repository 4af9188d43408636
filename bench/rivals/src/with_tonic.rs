//! tonic, with prost. The service is written out, so it needs neither protoc nor a router.

use std::convert::Infallible;
use std::future::{Ready, ready};
use std::task::{Context, Poll};

use tonic::body::Body;
use tonic::codegen::http::uri::PathAndQuery;
use tonic::codegen::{BoxFuture, Service, http};
use tonic::server::UnaryService;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Endpoint, Server};
use tonic::{Request, Response, Status, client, server};
use tonic_prost::ProstCodec;

use crate::{Echo, LISTEN, Result};

#[derive(Clone, prost::Message)]
struct Value {
    #[prost(fixed64, tag = "1")]
    value: u64,
}

#[derive(Clone)]
struct Mirror;

impl UnaryService<Value> for Mirror {
    type Response = Value;
    type Future = Ready<std::result::Result<Response<Value>, Status>>;

    fn call(&mut self, request: Request<Value>) -> Self::Future {
        ready(Ok(Response::new(request.into_inner())))
    }
}

impl Service<http::Request<Body>> for Mirror {
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<Self::Response, Infallible>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<std::result::Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        Box::pin(async {
            Ok(server::Grpc::new(ProstCodec::default()).unary(Mirror, request).await)
        })
    }
}

pub async fn serve() -> Result<()> {
    let incoming = TcpIncoming::bind(LISTEN.parse()?)?.with_nodelay(Some(true));
    println!("{}", incoming.local_addr()?);
    Ok(Server::builder().serve_with_incoming(Mirror, incoming).await?)
}

pub async fn connect(addr: &str) -> Result<client::Grpc<Channel>> {
    let endpoint = Endpoint::from_shared(format!("http://{addr}"))?.tcp_nodelay(true);
    Ok(client::Grpc::new(endpoint.connect().await?))
}

impl Echo for client::Grpc<Channel> {
    async fn echo(&mut self, value: u64) -> Result<u64> {
        self.ready().await?;
        let path = PathAndQuery::from_static("/rivals.Mirror/Reflect");
        let reply: Response<Value> =
            self.unary(Request::new(Value { value }), path, ProstCodec::default()).await?;
        Ok(reply.into_inner().value)
    }
}
