use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Draft, RawBytes};
use crate::codec::Encoding::{self, Cereal, HgProc, Positional};

fn encoded(encoding: Encoding, value: &impl Serialize) -> petasos_na::Result<Vec<u8>> {
    let mut payload = Default::default();
    encoding.encode(value, &mut payload).map(|()| Draft::read(&payload).unwrap().bytes.to_vec())
}

fn is<T: Serialize + DeserializeOwned + PartialEq + std::fmt::Debug>(
    of: Encoding,
    value: T,
    bytes: &[u8],
) {
    assert_eq!(encoded(of, &value).unwrap(), bytes);
    assert_eq!(of.decode(bytes), Ok(value));
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum Mode {
    Plain,
    Fast,
    With(u8),
}

#[test]
fn values_have_the_bytes_of_hg_proc_and_of_thallium() {
    // Recorded from Margo.
    let record = b"\x09\0\0\0\0\0\x01\0\0\x06\0\0\0\0\0\0\0owner\0\0\0\xfd\xff";
    is(HgProc, (9_u8, (1_u64 << 40, "owner".to_owned()), -3_i16), record);
    is(HgProc, Some(String::new()), b"\x01\0\0\0\0\0\0\0\0\0\0");
    is(HgProc, (None::<String>, true), b"\0\0\0\0\0\0\0\0\x01");
    is(HgProc, (Mode::Fast, *b"ab", RawBytes(b"rest".into())), b"\x01\0\0\0abrest");
    let map = BTreeMap::from([("k".to_owned(), vec![0.5_f32])]);
    is(Cereal, map, b"\x01\0\0\0\0\0\0\0\x01\0\0\0\0\0\0\0k\x01\0\0\0\0\0\0\0\0\0\0\x3f");
}

#[test]
fn raw_bytes_have_a_length_for_other_peers() {
    assert_eq!(Positional.decode(b"\x02\0\0\0\0\0\0\0ab"), Ok(RawBytes(b"ab".into())));
}

#[test]
fn type_with_no_layout_is_named_both_ways() {
    fn names<T: Serialize + DeserializeOwned>(value: T, bytes: &[u8], name: &str) {
        let errors =
            [encoded(HgProc, &(value,)).unwrap_err(), HgProc.decode::<(T,)>(bytes).err().unwrap()];
        for error in errors.map(|it| it.to_string()) {
            assert!(error.contains(&format!("{name} has no layout")), "{error}");
        }
    }
    names(Mode::With(1), b"\x02\0\0\0\x01", "Mode");
    names(Some(7_u32), b"\x07\0\0\0", "Option<u32>");
    names('c', b"c", "char");
    names(1_u128, &[0; 16], "u128");
}

#[test]
fn strings_that_c_could_not_have_made_are_refused() {
    let error = |bytes: &[u8]| HgProc.decode::<String>(bytes).unwrap_err().to_string();
    assert!(error(&[0; 8]).contains("is NULL"));
    assert!(error(b"\x01\0\0\0\0\0\0\0k").contains("Thallium"));
    assert!(error(&[0xff; 9]).contains("end too early"));
    assert!(encoded(HgProc, &"a\0b").unwrap_err().to_string().contains("zero byte"));
}
