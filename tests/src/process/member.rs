//! What a member of a test's group serves.

use petasos::{Broadcast, EngineHandle, Group, RemoteRead, Result, Rpc, Streaming};

/// Yields the member's rank.
pub const RANK: Rpc<(), Vec<usize>> = Rpc::new("member.rank");
/// All ranks, in order.
pub const RANKS: Broadcast<(), Vec<usize>> = Broadcast::new(RANK, |low, high| [low, high].concat());
/// The sum of the bytes behind a handle, times the number of members.
pub const SUM: Broadcast<RemoteRead, u64> = Broadcast::new(Rpc::new("member.sum"), |a, b| a + b);
/// Sends the member's rank, and then nothing for as long as the stream lasts.
pub const IDLE: Rpc<(), Streaming<usize>> = Rpc::new("member.idle");

/// Serves all of these, and joins `group`.
pub fn serve(engine: &EngineHandle, group: &Group, rank: usize) -> Result<()> {
    engine.register(RANK, async move |_, ()| Ok(vec![rank]))?;
    engine.register(SUM.rpc(), async |call, data| {
        let bytes = call.pull(&data, vec![0; data.len() as usize]).await?;
        Ok(bytes.into_iter().map(u64::from).sum())
    })?;
    engine.register_stream(IDLE, async move |sender, ()| {
        sender.send(&rank).await?;
        sender.closed().await
    })?;
    group.relay(RANKS)?;
    group.relay(SUM)?;
    group.join(rank)
}
