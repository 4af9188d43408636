//! Both state machines, joined by queues and a fake fabric.

mod endings;
mod fabric;
mod interleavings;
mod pair;
mod violations;
mod ways;
