//! The engine on a simulated network: single faults, and seeded runs that mix them all.

mod daemon;
mod faults;
mod limits;
mod seeded;
