//! The entry point for a fuzzer.

use petasos_na::provider::ConnId;

use super::framing::Framing;
use crate::datagram::testbed::Recorder;

/// Reads a stream whole, and then in parts. Panics unless both find the same frames.
///
/// The first four bytes of the input are the lengths of the parts, in turn.
pub fn fuzz_stream(input: &[u8]) {
    let Some((cuts, stream)) = input.split_first_chunk::<4>() else { return };
    let read = |lengths: &[usize]| {
        let (mut framing, mut sink) = (Framing::default(), Recorder::connected(ConnId(0)));
        let mut rest = stream;
        let parts = lengths.iter().cycle().map(|len| rest.split_off(..rest.len().min(*len)));
        let mut parts = parts.flatten().take_while(|part| !part.is_empty());
        let result = parts.try_for_each(|part| framing.feed(ConnId(0), part, &mut sink));
        (result, sink.frames(ConnId(0)))
    };
    assert_eq!(read(&[stream.len()]), read(&cuts.map(|cut| usize::from(cut) + 1)));
}

#[cfg(test)]
proptest::proptest! {
    #![proptest_config(crate::datagram::testbed::seeded(64))]

    #[test]
    fn frames_do_not_depend_on_how_the_stream_is_cut(cuts: [u8; 4], frames: Vec<Vec<u8>>) {
        let framed = frames.iter().map(|it| [&(it.len() as u32).to_le_bytes(), &it[..]].concat());
        fuzz_stream(&cuts.map(|cut| cut % 32).into_iter().chain(framed.flatten()).collect::<Vec<_>>());
    }
}
