//! Memory that peers can reach, for as long as its owner wants.

use std::sync::Arc;

use super::{Key, Memory, Node, Permission};
use crate::access::RegionId;
use crate::error::Result;
use crate::state::closed;

/// Exposed memory. Dropping it shuts peers out, and frees the memory once nothing touches it.
#[derive(Debug)]
pub struct Exposure {
    node: Arc<Node>,
    pub(super) region: RegionId,
    key: Key,
}

impl Exposure {
    /// Exposes `memory` to whoever is given the key.
    pub fn new(node: &Arc<Node>, memory: Memory, permission: Permission) -> Result<Self> {
        let memory = Box::new(memory);
        let mut state = node.lock()?;
        if !state.life.is_working() {
            return Err(closed());
        }
        let (region, key) = state.expose(memory, permission);
        Ok(Self { node: node.clone(), region, key })
    }

    /// The key to all of it.
    pub fn key(&self) -> Key {
        self.key
    }

    /// Its engine.
    pub fn node(&self) -> &Arc<Node> {
        &self.node
    }
}

impl Drop for Exposure {
    fn drop(&mut self) {
        if let Ok(mut state) = self.node.lock() {
            state.retire(self.region, None);
        }
    }
}
