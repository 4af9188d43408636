//! A crew under `loom`.
#![cfg(not(miri))]

use std::sync::Arc;

use loom::cell::UnsafeCell;
use loom::sync;
use loom::thread::{self, yield_now};

#[path = "../src/copy/crew.rs"]
mod crew;

use self::crew::Crew;

/// `loom` fails a run in which two threads touch one of these without an order between them.
#[derive(Default)]
struct Target([UnsafeCell<u8>; 2]);

// SAFETY: that is what is checked.
unsafe impl Sync for Target {}

impl Target {
    fn bump(&self, at: usize) -> u8 {
        // SAFETY: the same.
        self.0[at].with_mut(|byte| unsafe { byte.replace(*byte + 1) })
    }
}

/// Makes a copy whose second part fails.
fn copy(crew: &Crew) {
    let target = Target::default();
    let work =
        |part: std::ops::Range<usize>| part.map(|at| (target.bump(at), at)).all(|it| it == (0, 0));
    assert!(!crew.share(2, 1, &work, &|| ()));
    assert_eq!([0, 1].map(|at| target.bump(at)), [1, 1]);
}

fn check(others: &'static [fn(&Crew)]) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(2);
    model.check(move || {
        let crew = Arc::<Crew>::default();
        let start = |other: &'static fn(&Crew)| {
            let crew = crew.clone();
            thread::spawn(move || other(&crew))
        };
        let threads: Vec<_> = others.iter().map(start).collect();
        copy(&crew);
        copy(&crew);
        threads.into_iter().for_each(|thread| thread.join().unwrap());
    });
}

#[test]
fn each_part_is_done_once_and_before_its_copy_returns() {
    check(&[|crew| _ = crew.help()]);
}

#[test]
fn two_cores_copy_at_once_and_help_each_other() {
    check(&[|crew| {
        copy(crew);
        crew.help();
    }]);
}
