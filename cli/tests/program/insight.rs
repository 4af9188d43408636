//! `ping`, `status` and `call` against any server, and `serve --metrics`.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Command, Stdio};

use petasos::{Engine, Error, Rpc};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::support::{Run, Server, petasos};

#[derive(Serialize, Deserialize)]
enum Shape {
    Dot,
    Box { sides: (f64, f64), label: Option<String> },
}

fn service(listen: &str) -> Engine {
    let engine = Engine::builder().listen(listen).build().unwrap();
    let area = async |_, shape| match shape {
        Shape::Box { sides: (width, height), label } => Ok((width * height, label)),
        dot => Err(dot),
    };
    engine.register(Rpc::new("shape.area").service(2).version(3), area).unwrap();
    engine
        .register(Rpc::<(), ()>::new("fail"), async |_, ()| Err(Error::other("no room")))
        .unwrap();
    engine.register(Rpc::<i8, i8>::new("negate"), async |_, number| Ok(-number)).unwrap();
    engine
}

#[test]
fn call_reaches_any_handler_and_says_what_is_wrong() {
    let server = service("tcp://");
    let call = |args: &str| petasos(&format!("call {} {args}", server.addr()));
    let area = |json: &str| call(&format!("shape.area --service 2 --rpc-version 3 {json}"));
    assert_eq!(area(r#"{"Box":{"sides":[2,1.5]}}"#).ends_with(0).json(), [json!([3.0, null])]);
    assert_eq!(call("negate -5").ends_with(0).out, "5\n");
    area(r#""Dot""#).ends_with(1).complains(r#"the handler failed: "Dot""#);
    area(r#"{"Box":{}}"#).ends_with(1).complains("missing field `sides`");
    area("Dot").ends_with(2).complains("put text in quotes");
    call("fail").ends_with(1).complains("the handler failed: no room");
    call("negate 300").ends_with(1).complains("`300`, expected i8");
    call("missing").ends_with(1).complains("no handler");
}

#[test]
fn any_server_answers_ping_and_status_but_hides_its_clients_from_strangers() {
    for (listen, is_owner) in [("shm://", true), ("tcp://127.0.0.1:0", false)] {
        let server = service(listen);
        let run = |args: &str| petasos(&format!("{args} {}", server.addr())).ends_with(0);
        assert!(run("ping").out.contains("5 of 5 answered"));
        petasos(&format!("call {} negate 1", server.addr())).ends_with(0);
        let status = &run("status --json").json()[0];
        let rpc = &status["rpcs"][1];
        assert_eq!(
            json!([rpc["name"], rpc["calls"], rpc["calls_per_second"]]),
            json!(["negate", 1, 0.0])
        );
        assert_eq!([status["peers"].is_array(), status["calls"].is_array()], [is_owner; 2]);
        let text = run("status").out;
        assert!(text.contains("shape.area (service 2, version 3)"), "{text}");
        assert_eq!([text.contains("busiest peers"), !text.contains("hidden")], [is_owner; 2]);
    }
}

#[test]
fn status_of_serve_is_open_to_loopback_and_is_watched_until_the_pipe_closes() {
    let server = Server::start("tcp://127.0.0.1:0");
    let mut watch = server.client("status --json --watch").stdout(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(watch.stdout.take().unwrap()).lines();
    let seen = lines.take(2).map(|line| serde_json::from_str::<serde_json::Value>(&line.unwrap()));
    assert_eq!(seen.filter(|it| it.as_ref().unwrap()["peers"].is_array()).count(), 2);
    assert!(watch.wait().unwrap().success());
}

#[test]
fn watched_status_follows_a_server_that_restarts_elsewhere() {
    let folder = tempfile::tempdir().unwrap();
    let (file, old) = (folder.path().join("addr"), service("tcp://127.0.0.1:0"));
    petasos::addr_file::write(&file, old.addr()).unwrap();
    let mut command = petasos(&format!("status @{} --json --watch", file.display()));
    let mut watch = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert!(lines.next().unwrap().contains("shape.area"));
    let new = Engine::builder().listen("tcp://127.0.0.1:0").build().unwrap();
    new.register(Rpc::<(), ()>::new("successor"), async |_, ()| Ok(())).unwrap();
    drop(old);
    let said = BufReader::new(watch.stderr.take().unwrap()).lines().next().unwrap().unwrap();
    assert!(said.ends_with("waiting for the server"), "{said}");
    petasos::addr_file::write(&file, new.addr()).unwrap();
    assert!(lines.any(|line| line.contains("successor")));
    drop(lines);
    assert!(watch.wait().unwrap().success());
}

#[test]
fn status_and_call_need_the_secret() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("secret"), "sixteen bytes or more").unwrap();
    std::fs::write(folder.path().join("config"), "secret_file = 'secret'").unwrap();
    let config = format!("--config {}/config", folder.path().display());
    let server = Server::start(&format!("tcp:// {config}"));
    for command in ["status ADDR", "call ADDR petasos.echo [1]"] {
        let command = command.replace("ADDR", &server.addr);
        petasos(&command).ends_with(1).complains("secret");
        petasos(&format!("{command} {config}")).ends_with(0);
    }
}

/// A server that has answered one call and refused another, and where its metrics are.
fn measured() -> (Server, String) {
    let mut serve = petasos("serve shm:// --metrics 127.0.0.1:0");
    let mut server = Server::spawn(serve.stderr(Stdio::piped()));
    let said =
        BufReader::new(server.process.stderr.take().unwrap()).lines().next().unwrap().unwrap();
    let at = said.split_once("http://").unwrap().1.trim_end_matches("/metrics").to_owned();
    petasos(&format!("call {} petasos.echo [1]", server.addr)).ends_with(0);
    petasos(&format!("call {} from\"a-peer", server.addr)).ends_with(1);
    (server, at)
}

fn fetch(at: &str, request: &str) -> String {
    let (mut stream, mut reply) = (TcpStream::connect(at).unwrap(), String::new());
    stream.write_all(request.as_bytes()).unwrap();
    stream.read_to_string(&mut reply).unwrap();
    reply
}

const GET: &str = "GET /metrics HTTP/1.1\r\nHost: any\r\n\r\n";

#[test]
fn metrics_count_calls_beside_a_silent_client_and_have_no_name_from_a_peer() {
    let (mut server, at) = measured();
    let _silent = TcpStream::connect(&at).unwrap();
    let page = fetch(&at, GET);
    let echo = r#"{rpc="petasos.echo",service="0",version="1""#;
    for line in [
        "HTTP/1.1 200 OK".into(),
        "petasos_calls_refused_total 1".into(),
        format!("petasos_rpc_calls_total{echo}}} 1"),
        format!("petasos_rpc_duration_seconds_bucket{echo},le=\"17.179869184\"}} 1"),
    ] {
        assert!(page.lines().any(|it| it == line), "no {line} in {page}");
    }
    assert!(!page.contains("a-peer"));
    assert!(fetch(&at, &GET.replace("metrics", "other")).starts_with("HTTP/1.1 404"));
    assert!(fetch(&at, "\0\r\n\r\n").starts_with("HTTP/1.1 400"));
    petasos(&format!("serve shm:// --metrics {at}")).ends_with(1).complains("cannot serve metrics");
    server.signal(rustix::process::Signal::TERM);
    assert_eq!(server.status(), Some(0));
}

#[test]
#[ignore = "needs promtool"]
fn promtool_finds_no_fault_with_the_metrics() {
    let ((_server, at), mut file) = (measured(), tempfile::NamedTempFile::new().unwrap());
    file.write_all(fetch(&at, GET).split_once("\r\n\r\n").unwrap().1.as_bytes()).unwrap();
    Command::new("promtool").args(["check", "metrics"]).stdin(file.reopen().unwrap()).ends_with(0);
}
