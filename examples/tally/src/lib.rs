//! The tally service: what its clients and servers share, and its handlers.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use petasos::{EngineHandle, RemoteRead, Rpc};
use serde::{Deserialize, Serialize};

/// Adds one sample to a series.
pub const RECORD: Rpc<(String, f64), (), TallyError> = Rpc::new("tally.record");
/// Adds all of the samples in the caller's array of `f64`.
pub const RECORD_MANY: Rpc<(String, RemoteRead), (), TallyError> = Rpc::new("tally.record_many");
/// Sums a series up, once it has at least this many samples.
pub const SUMMARY: Rpc<(String, u64), Summary> = Rpc::new("tally.summary").idempotent();

/// What a server keeps of a series.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Summary {
    /// The number of samples.
    pub count: u64,
    /// Their sum.
    pub sum: f64,
}

impl Summary {
    fn of(sample: f64) -> Result<Self, TallyError> {
        sample.is_finite().then_some(Self { count: 1, sum: sample }).ok_or(TallyError::BadSample)
    }

    /// The summary of the samples of both.
    pub fn merge(self, other: Self) -> Self {
        Self { count: self.count + other.count, sum: self.sum + other.sum }
    }
}

/// Why samples were not recorded.
#[derive(Debug, Serialize, Deserialize)]
pub enum TallyError {
    /// One of them is not a finite number.
    BadSample,
    /// They could not be fetched from the client.
    Transfer(petasos::Error),
}

impl From<petasos::Error> for TallyError {
    fn from(error: petasos::Error) -> Self {
        Self::Transfer(error)
    }
}

impl std::fmt::Display for TallyError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::BadSample => f.write_str("a sample is not a finite number"),
            Self::Transfer(error) => error.fmt(f),
        }
    }
}

#[derive(Clone, Default)]
struct Table(Arc<Mutex<HashMap<String, Summary>>>);

impl Table {
    fn add(&self, series: String, more: Summary) {
        let mut table = self.0.lock().unwrap();
        let summary = table.entry(series).or_default();
        *summary = summary.merge(more);
    }

    fn get(&self, series: &str) -> Summary {
        self.0.lock().unwrap().get(series).copied().unwrap_or_default()
    }
}

/// Registers the service's handlers.
pub fn serve(engine: &EngineHandle) -> petasos::Result<()> {
    let shared = Table::default();

    let table = shared.clone();
    engine.register(RECORD, async move |_call, (series, sample)| {
        table.add(series, Summary::of(sample)?);
        Ok(())
    })?;

    let table = shared.clone();
    engine.register(SUMMARY, async move |call, (series, at_least)| {
        while table.get(&series).count < at_least {
            call.engine().sleep(Duration::from_millis(10)).await?;
        }
        Ok(table.get(&series))
    })?;

    // New in this step. Samples pass through these 8 buffers, however many the clients send.
    let pool = engine.pool(8, 256 * 1024)?;
    engine.register(RECORD_MANY, async move |call, (series, samples)| {
        let mut batch = Summary::default();
        let mut chunks = call.pull_chunks(&samples, &pool);
        while let Some(chunk) = chunks.next().await? {
            for bytes in chunk.chunks(size_of::<f64>()) {
                let bytes = bytes.try_into().map_err(|_| TallyError::BadSample)?;
                batch = batch.merge(Summary::of(f64::from_ne_bytes(bytes))?);
            }
        }
        shared.add(series, batch);
        Ok(())
    })
}
