//! Behaviour that takes one transport, or one exact order of events, to show.

mod addresses;
mod devices;
mod fairness;
mod files;
mod handlers;
mod memory;
mod progress;
mod pushes;
mod sessions;
