//! The `petasos` program, run as real processes.

mod commands;
mod input;
mod lifetime;
mod perf;
mod support;
mod verify;
