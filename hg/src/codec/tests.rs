use std::collections::{BTreeMap, HashMap};

use serde::Deserialize;

use super::Encoding::{Named, Positional};
use super::*;
use crate::Bytes;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum Tree {
    Leaf,
    Boxed(Box<Tree>),
    Pair(i8, Option<char>),
    Named { list: Vec<Tree>, map: BTreeMap<String, (u128, f64)>, bytes: Bytes },
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Flat {
    #[serde(flatten)]
    rest: BTreeMap<String, u8>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
enum Untagged {
    Number(i64),
    List(Vec<Untagged>),
    Nothing,
}

fn encoded<T: Serialize>(encoding: Encoding, value: &T) -> Payload {
    let mut payload = Payload::default();
    encoding.encode(value, &mut payload).unwrap();
    payload
}

fn refusal<T: DeserializeOwned>(encoding: Encoding, bytes: &[u8]) -> String {
    encoding.decode::<T>(bytes).err().expect("it was accepted").to_string()
}

fn convert<T: DeserializeOwned>(value: &impl Serialize) -> Result<T> {
    Named.decode(&encoded(Named, value))
}

#[test]
fn every_shape_survives_and_no_part_of_it_or_more_than_it_is_accepted() {
    let list = vec![Tree::Leaf, Tree::Boxed(Box::new(Tree::Pair(-1, Some('é'))))];
    let map = [("key".to_owned(), (u128::MAX, 0.5))].into();
    let tree = Tree::Named { list, map, bytes: vec![7; 100].into() };
    for encoding in [Positional, Named] {
        let bytes = encoded(encoding, &tree);
        assert_eq!(encoding.decode::<Tree>(&bytes).unwrap(), tree);
        assert!((0..bytes.len()).all(|len| encoding.decode::<Tree>(&bytes[..len]).is_err()));
        for extra in 0..=u8::MAX {
            let longer = [&bytes[..], &[extra]].concat();
            assert!(refusal::<Tree>(encoding, &longer).contains("left over"), "{extra}");
        }
    }
}

#[test]
fn positional_format_is_fixed_width_little_endian() {
    let expected = b"\x01\x02\x01\x02\0\0\0\0\0\0\0hi\x02\0\0\0\xff\0";
    assert_eq!(*encoded(Positional, &(0x0201u16, Some("hi"), Tree::Pair(-1, None))), *expected);
    assert_eq!(*encoded(Positional, &vec![1u8, 2]), *encoded(Positional, &Bytes::from(vec![1, 2])));
}

#[test]
fn named_format_is_messagepack_with_the_names_of_fields_and_variants() {
    let tree = Tree::Named { list: vec![Tree::Leaf], map: BTreeMap::new(), bytes: vec![7].into() };
    let expected = b"\x81\xa5Named\x83\xa4list\x91\xa4Leaf\xa3map\x80\xa5bytes\xc4\x01\x07";
    assert_eq!(*encoded(Named, &tree), *expected);
}

#[test]
fn named_fields_come_and_go_by_the_attributes_of_serde() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Old {
        name: String,
        size: u32,
        gone: Option<Tree>,
    }
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct New {
        size: u64,
        #[serde(rename = "name")]
        key: String,
        #[serde(default)]
        copies: u8,
    }
    let old = Old { name: "a".into(), size: 3, gone: Some(Tree::Pair(1, None)) };
    assert_eq!(convert(&old), Ok(New { size: 3, key: "a".into(), copies: 0 }));
    let new = New { size: 3, key: "a".into(), copies: 2 };
    assert_eq!(convert(&new), Ok(Old { gone: None, ..old }));
    assert!(convert::<Old>(&New { size: 1 << 32, ..new }).is_err());
    let error = convert::<Old>(&BTreeMap::from([("name", "a")])).unwrap_err();
    assert!(error.to_string().contains("missing field `size`"), "{error}");
}

#[test]
fn type_that_describes_itself_is_named_or_else_refused_with_the_cure() {
    let flat = Flat { rest: [("a".to_owned(), 1)].into() };
    let untagged = Untagged::List(vec![Untagged::Number(-300), Untagged::Nothing]);
    let error = Positional.encode(&flat, &mut Payload::default()).unwrap_err();
    for text in [error.to_string(), refusal::<Untagged>(Positional, &[])] {
        assert!(text.contains("Rpc::named, or remove serde's flatten, untagged"), "{text}");
    }
    assert_eq!((convert(&flat), convert(&untagged)), (Ok(flat), Ok(untagged)));
}

#[test]
fn bytes_may_be_named_as_text_or_as_a_list() {
    let bytes = Bytes::from(b"hi".to_vec());
    assert_eq!([convert(&"hi"), convert(&[104, 105])], [Ok(bytes.clone()), Ok(bytes.clone())]);
    assert_eq!(convert(&bytes), Ok(b"hi".to_vec()));
}

#[test]
fn huge_length_allocates_nothing() {
    fn ends_early<T: DeserializeOwned>(marker: u8) -> bool {
        let named = refusal::<T>(Named, &[marker, 255, 255, 255, 255]);
        let positional = refusal::<T>(Positional, &(u64::MAX >> 8).to_le_bytes());
        [named, positional].iter().all(|text| text.contains("end too early"))
    }
    assert!(ends_early::<String>(0xdb) && ends_early::<Bytes>(0xc6) && ends_early::<Bytes>(0xdd));
    assert!(ends_early::<std::ffi::CString>(0xc6));
    assert!(ends_early::<Vec<u64>>(0xdd) && ends_early::<HashMap<u8, u8>>(0xdf));
}

#[test]
fn few_bytes_cannot_unfold_into_much_memory_or_time() {
    assert!(refusal::<Vec<()>>(Positional, &u64::MAX.to_le_bytes()).contains("too much memory"));
    for encoding in [Positional, Named] {
        let nones = encoded(encoding, &vec![None::<u8>; 100_000]);
        let text = refusal::<Vec<Option<[[u64; 32]; 32]>>>(encoding, &nones);
        assert!(text.contains("too much memory"), "{text}");
    }
}

#[test]
fn deep_nesting_is_refused_before_the_stack_ends() {
    let boxes = |depth| [1u32.to_le_bytes().repeat(depth), vec![0; 4]].concat();
    assert!(Positional.decode::<Tree>(&boxes(100)).is_ok());
    assert!(refusal::<Tree>(Positional, &boxes(1_000_000)).contains("nested more than 128 deep"));

    let lists = |depth| [vec![0x91; depth], vec![0]].concat();
    assert!(Named.decode::<Untagged>(&lists(100)).is_ok());
    assert!(refusal::<Untagged>(Named, &lists(1_000_000)).contains("nested more than 128 deep"));
    assert!(refusal::<serde::de::IgnoredAny>(Named, &lists(200)).contains("depth limit"));
}
