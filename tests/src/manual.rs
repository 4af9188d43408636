//! Makes doctests of the Rust code in the README and the manual.

macro_rules! pages {
    ($($name:ident $path:literal)*) => {
        $(
            #[cfg(doctest)]
            #[doc = include_str!(concat!("../../", $path))]
            mod $name {}
        )*

        #[test]
        fn every_page_is_in_the_readme_and_has_its_code_compiled() {
            let root = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
            let read = |path: &str| std::fs::read_to_string(root.join(path)).unwrap();
            for entry in root.join("docs").read_dir().unwrap() {
                let path = format!("docs/{}", entry.unwrap().file_name().display());
                if path.ends_with(".md") {
                    assert!(read("README.md").contains(&format!("]({path})")), "{path}");
                    assert!([$($path),*].contains(&&*path) || !read(&path).contains("```rust"), "{path}");
                }
            }
        }
    };
}

pages! {
    readme "README.md"
    bulk "docs/bulk.md"
    cluster "docs/cluster.md"
    configuration "docs/configuration.md"
    cores "docs/cores.md"
    evolution "docs/evolution.md"
    groups "docs/groups.md"
    guide "docs/guide.md"
    insight "docs/insight.md"
    memory "docs/memory.md"
    mercury "docs/mercury.md"
    restarts "docs/restarts.md"
    simulation "docs/simulation.md"
    slow_work "docs/slow-work.md"
    streams "docs/streams.md"
}
