//! Has the tests against a real build of Mercury run if `PETASOS_MERCURY` names its folder.

fn main() {
    println!("cargo::rerun-if-env-changed=PETASOS_MERCURY");
    println!("cargo::rustc-check-cfg=cfg(real_mercury)");
    if std::env::var_os("PETASOS_MERCURY").is_some() {
        println!("cargo::rustc-cfg=real_mercury");
    }
}
