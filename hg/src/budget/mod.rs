//! Limits that hold for a whole engine, and that its cores use without touching shared memory.

mod ledger;
#[cfg(test)]
mod model;

use std::sync;

pub(crate) use self::ledger::{Allowance, Budget, Pressure};
