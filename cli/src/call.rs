//! `petasos call`: any handler, with its arguments and its reply as JSON.

use petasos::{CallError, Error, Rpc, TraceContext};
use serde::Deserialize;

use crate::options::ClientOptions;
use crate::output::{self, Outcome, usage};

#[derive(clap::Args)]
pub struct Args {
    /// The server's address, or @FILE for the address in a file
    target: String,
    /// The RPC's name, as "petasos status" lists it
    rpc: String,
    /// Its arguments: null for none, a list for a tuple, an object for a struct
    #[arg(default_value = "null", allow_negative_numbers = true)]
    json: String,
    /// The instance of the service
    #[arg(long, value_name = "ID", default_value_t = 0)]
    service: u16,
    /// The RPC's version
    #[arg(long, value_name = "N", default_value_t = 1)]
    rpc_version: u16,
    /// Make the call a part of this trace, given as a W3C traceparent
    #[arg(long, value_name = "TRACEPARENT")]
    trace: Option<TraceContext>,
    #[command(flatten)]
    client: ClientOptions,
}

/// What a handler failed with.
#[derive(Deserialize)]
#[serde(untagged)]
enum Failure {
    Petasos(Error),
    Own(rmpv::Value),
}

pub fn run(args: Args) -> Outcome {
    let arguments: serde_json::Value = serde_json::from_str(&args.json).map_err(|error| {
        usage(format!("the arguments are not JSON: {error}; put text in quotes, as in '\"name\"'"))
    })?;
    let rpc = Rpc::<_, rmpv::Value, Failure>::with_name(&args.rpc).named();
    let client = args.client.client(&args.target)?;
    let call =
        || client.server.call(rpc.service(args.service).version(args.rpc_version), &arguments);
    let failure = match args.trace.map_or_else(call, |trace| trace.in_scope(call)).wait() {
        Ok(reply) => return output::json(&as_json(reply)),
        Err(CallError::Failed(error)) => return Err(error.into()),
        Err(CallError::App(Failure::Petasos(error))) => error.to_string(),
        Err(CallError::App(Failure::Own(error))) => as_json(error).to_string(),
    };
    Err(Error::other(format_args!("the handler failed: {failure}")).into())
}

/// Bytes become a list of numbers, and a key that is not text becomes the text of its JSON.
fn as_json(value: rmpv::Value) -> serde_json::Value {
    let key = |key| match as_json(key) {
        serde_json::Value::String(text) => text,
        other => other.to_string(),
    };
    match value {
        rmpv::Value::Array(list) => list.into_iter().map(as_json).collect(),
        rmpv::Value::Map(map) => {
            map.into_iter().map(|(name, it)| (key(name), as_json(it))).collect()
        }
        plain => serde_json::to_value(plain).unwrap_or_default(),
    }
}

#[cfg(test)]
mod tests {
    use rmpv::Value;

    use super::*;

    #[test]
    fn every_reply_has_a_form_in_json() {
        let pair = Value::Array(vec![1.into(), "a".into()]);
        let reply = Value::Map(vec![(pair, Value::Binary(vec![7])), (2.into(), f64::NAN.into())]);
        assert_eq!(as_json(reply), serde_json::json!({"[1,\"a\"]": [7], "2": null}));
    }
}
