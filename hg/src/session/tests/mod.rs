//! Two sessions, joined by a pair of queues.

mod calls;
mod life;
mod nesting;
mod pair;
mod violations;
