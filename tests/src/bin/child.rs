//! The process that the fault tests start, stop and kill.

fn main() {
    petasos_tests::process::orders::obey();
}
