//! The owner's side of chained GET: widens readable memory to whole words.
//!
//! A word never straddles a page, so the extra bytes are mapped whenever the span is.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use petasos_na::Result;
use petasos_na::provider::{Access, Arena, ConnId, Grant, Provider, Registration, Span};

use super::layer::{Layer, one_sided};

/// Keeps the bytes that a chained GET reads beyond a range inside its registration and its grant.
pub(super) struct Widened {
    word: usize,
    /// Registrations for peers to read. An entry lasts until its number is used again.
    readable: HashSet<Registration>,
    /// Each connection's widened grants: the grant that we gave, and the carrier's.
    grants: HashMap<ConnId, Vec<(Grant, Grant)>>,
}

impl Widened {
    /// # Safety
    ///
    /// `word` divides the page size, and the carrier reads lent memory from outside this program,
    /// as a device, the kernel or another process does: the extra bytes belong to other objects.
    pub unsafe fn new(word: usize) -> Self {
        Self { word, readable: HashSet::new(), grants: HashMap::new() }
    }

    /// The words that enclose `span`, and where it starts in them.
    fn widen(&self, span: Span) -> (Span, usize) {
        let lead = span.as_ptr().addr() % self.word;
        let len = (lead + span.len()).next_multiple_of(self.word);
        // SAFETY: a word lies in one page.
        (unsafe { Span::new(span.as_ptr().wrapping_sub(lead), len) }, lead)
    }
}

// SAFETY: the extra bytes are only read, and `new` says why that does no harm.
unsafe impl Layer for Widened {
    fn closed(&mut self, conn: ConnId) {
        self.grants.remove(&conn);
    }

    unsafe fn register(
        &mut self,
        below: &mut dyn Provider,
        span: Span,
        access: Access,
    ) -> Result<Registration> {
        let readable = access == Access::RemoteRead;
        let span = if readable { self.widen(span).0 } else { span };
        // SAFETY: the caller's promise, which covers the pages that the extra bytes are in.
        let registration = unsafe { one_sided(below)?.register(span, access)? };
        if readable {
            self.readable.insert(registration);
        } else {
            self.readable.remove(&registration);
        }
        Ok(registration)
    }

    unsafe fn lend(
        &mut self,
        below: &mut dyn Provider,
        conn: ConnId,
        registration: Registration,
        span: Span,
        arena: Option<&Arc<Arena>>,
    ) -> Option<Grant> {
        if !self.readable.contains(&registration) {
            // SAFETY: the caller's promise.
            return unsafe { below.rma()?.lend(conn, registration, span, arena) };
        }
        let (words, lead) = self.widen(span);
        // A pool may end in the middle of a word. Its last bytes are then lent as plain memory.
        let arena = arena.filter(|arena| arena.span().offset_of(words).is_some());
        // SAFETY: the caller's promise. The registration is as wide, and `new` covers the extra bytes.
        let carriers = unsafe { below.rma()?.lend(conn, registration, words, arena) }?;
        let ours = Grant { address: carriers.address + lead as u64, ..carriers };
        self.grants.entry(conn).or_default().push((ours, carriers));
        Some(ours)
    }

    fn recall(&mut self, below: &mut dyn Provider, conn: ConnId, grant: Grant) {
        let widened = self.grants.get_mut(&conn).and_then(|grants| {
            let index = grants.iter().position(|&(ours, _)| ours == grant)?;
            Some(grants.swap_remove(index).1)
        });
        if let Some(rma) = below.rma() {
            rma.recall(conn, widened.unwrap_or(grant));
        }
    }
}
