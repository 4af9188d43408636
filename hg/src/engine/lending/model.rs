//! A loan under `loom`.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use loom::sync::{self, atomic::AtomicU32};
use loom::thread;

#[path = "loan.rs"]
#[expect(clippy::duplicate_mod, reason = "the same code, over loom's types")]
mod loan;

use self::loan::Loan;

#[test]
fn requests_run_once_and_in_order_whenever_the_loan_ends() {
    loom::model(|| {
        let (loan, turn) = (Arc::new(Loan::new()), Arc::new(AtomicU32::new(0)));
        // Only the loan orders these.
        let dispatch = |turn: &AtomicU32, request| {
            assert_eq!(turn.load(Relaxed), request);
            turn.store(request + 1, Relaxed);
        };
        loan.feed(|| 0);
        let (lent, theirs) = (loan.clone(), turn.clone());
        let borrower = thread::spawn(move || {
            std::iter::from_fn(|| lent.next()).for_each(|request| dispatch(&theirs, request));
        });
        for request in 1..4 {
            let mut kept = Some(request);
            loan.feed(|| kept.take().unwrap());
            kept.into_iter().for_each(|request| dispatch(&turn, request));
        }
        borrower.join().unwrap();
        assert!(turn.load(Relaxed) == 4 && loan.is_over());
    });
}
