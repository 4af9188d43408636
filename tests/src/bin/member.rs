//! A member of a group, for tests that kill and restart one: `member FOLDER RANK SIZE LISTEN`.
//!
//! It ends with its standard input.

use petasos::{Engine, Group, Result};
use petasos_tests::process::member;

fn main() -> Result<()> {
    let args: Vec<_> = std::env::args().collect();
    let [_, folder, rank, size, listen] = &args[..] else { panic!("FOLDER RANK SIZE LISTEN") };
    let engine = Engine::builder().listen(listen).build()?;
    member::serve(
        &engine,
        &Group::from_folder(&engine, folder, size.parse().unwrap())?,
        rank.parse().unwrap(),
    )?;
    std::io::copy(&mut std::io::stdin(), &mut std::io::sink())?;
    Ok(())
}
