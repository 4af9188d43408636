//! Streams of replies.
//!
//! A stream is opened by a call, and from then on is no call: items go to the subscriber in short calls
//! of their own, and word of what it has taken comes back likewise. Each is answered at once, so a
//! stream that is idle or stalled holds no place and no credit.

mod flow;
mod sender;
mod share;
mod subscription;
mod table;

use std::fmt;
use std::marker::PhantomData;

pub use self::sender::StreamSender;
pub use self::subscription::Subscription;

/// Stands for the reply of an RPC that answers with a stream of `T`.
///
/// ```
/// use petasos::{Engine, Rpc, Streaming};
///
/// const COUNT: Rpc<u32, Streaming<u32>> = Rpc::new("example.count");
///
/// let engine = Engine::new()?;
/// engine.register_stream(COUNT, async |sender, end| {
///     for number in 0..end {
///         sender.send(&number).await?;
///     }
///     Ok(())
/// })?;
///
/// let mut numbers = engine.local_peer()?.subscribe(COUNT, &2).wait()?;
/// assert_eq!(numbers.next().wait()?, Some(0));
/// assert_eq!(numbers.next().wait()?, Some(1));
/// assert_eq!(numbers.next().wait()?, None);
/// # Ok::<(), petasos::Error>(())
/// ```
pub struct Streaming<T>(PhantomData<fn() -> T>);

impl<T> fmt::Debug for Streaming<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Streaming")
    }
}
