//! The `petasos` program, run as real processes.

mod commands;
mod hosts;
mod input;
mod insight;
mod lifetime;
mod perf;
mod support;
mod verify;
