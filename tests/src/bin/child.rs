//! The process that the fault tests start, stop and kill.

use petasos_tests::process::blocks::Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn main() {
    petasos_tests::process::orders::obey();
}
