//! The engine on a simulated network: single faults, and seeded runs that mix them all.

mod advances;
mod arrays;
mod crowd;
mod daemon;
mod deadlocks;
mod errors;
mod faults;
mod isolation;
mod limits;
mod overload;
mod ranges;
mod rpc_limits;
mod seeded;
mod service;
