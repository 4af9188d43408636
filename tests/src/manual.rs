//! Makes doctests of the Rust code in the README and the manual, and checks their links.

macro_rules! pages {
    ($($name:ident $path:literal)*) => {
        $(
            #[cfg(doctest)]
            #[doc = include_str!(concat!("../../", $path))]
            mod $name {}
        )*

        #[cfg(test)]
        const COMPILED: &[&str] = &[$($path),*];
    };
}

pages! {
    readme "README.md"
    bulk "docs/bulk.md"
    cluster "docs/cluster.md"
    configuration "docs/reference/configuration.md"
    cores "docs/cores.md"
    evolution "docs/evolution.md"
    from_mercury "docs/from-mercury.md"
    groups "docs/groups.md"
    guide "docs/guide.md"
    insight "docs/insight.md"
    memory "docs/memory.md"
    mercury "docs/mercury.md"
    restarts "docs/restarts.md"
    simulation "docs/simulation.md"
    slow_work "docs/slow-work.md"
    streams "docs/streams.md"
    trust "docs/trust.md"
    tutorial "docs/tutorial.md"
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::{Path, PathBuf};

    use super::COMPILED;

    fn root() -> PathBuf {
        Path::new(env!("CARGO_MANIFEST_DIR")).join("..").canonicalize().unwrap()
    }

    /// The README, and every page under `docs/`.
    fn pages() -> Vec<PathBuf> {
        let (mut pages, mut folders) = (vec![root().join("README.md")], vec![root().join("docs")]);
        while let Some(folder) = folders.pop() {
            for path in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
                if path.is_dir() {
                    folders.push(path);
                } else if path.extension().is_some_and(|extension| extension == "md") {
                    pages.push(path);
                }
            }
        }
        pages
    }

    /// A page without its blocks of code.
    fn prose(page: &Path) -> String {
        fs::read_to_string(page).unwrap().split("\n```").step_by(2).collect()
    }

    /// The targets of a page's relative links, as they are written.
    fn links(page: &Path) -> Vec<String> {
        let outside_code: String = prose(page).split('`').step_by(2).collect();
        let targets = outside_code.split("](").skip(1).map(|rest| rest.split(')').next().unwrap());
        targets.filter(|target| !target.contains("://")).map(String::from).collect()
    }

    /// The anchors that GitHub gives to a page's headings.
    fn anchors(page: &Path) -> Vec<String> {
        let anchor = |heading: &str| {
            let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
            words.chars().filter(|it| it.is_alphanumeric() || "-_".contains(*it)).collect()
        };
        prose(page).lines().filter(|line| line.starts_with('#')).map(anchor).collect()
    }

    /// The file that a link on `page` leads to, if both that and the link's anchor exist.
    fn resolve(page: &Path, link: &str) -> Option<PathBuf> {
        let (path, anchor) = link.split_once('#').unwrap_or((link, ""));
        let file = match path {
            "" => page.to_owned(),
            _ => page.parent()?.join(path).canonicalize().ok()?,
        };
        (anchor.is_empty() || anchors(&file).iter().any(|it| it == anchor)).then_some(file)
    }

    #[test]
    fn every_page_is_linked_from_the_readme_or_the_index() {
        let mut linked = vec![root().join("README.md")];
        for start in ["README.md", "docs/README.md"].map(|path| root().join(path)) {
            linked.extend(links(&start).iter().filter_map(|link| resolve(&start, link)));
        }
        for page in pages() {
            assert!(linked.contains(&page), "{}", page.display());
        }
    }

    #[test]
    fn every_block_of_rust_is_compiled() {
        for page in pages() {
            let is_compiled = COMPILED.iter().any(|path| root().join(path) == page);
            for block in fs::read_to_string(&page).unwrap().split("\n```").skip(1).step_by(2) {
                let language = block.lines().next().unwrap();
                let is_tested = is_compiled && ["rust", "rust,no_run"].contains(&language);
                assert!(is_tested || !language.starts_with("rust"), "{}", page.display());
            }
        }
    }

    #[test]
    fn every_relative_link_leads_to_a_file_and_a_heading() {
        let mut broken = Vec::new();
        for page in pages() {
            for link in links(&page).iter().filter(|link| resolve(&page, link).is_none()) {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
        assert!(broken.is_empty(), "{broken:#?}");
    }

    #[test]
    fn missing_files_and_headings_do_not_resolve() {
        let index = root().join("docs/README.md");
        assert!(resolve(&index, "tutorial.md#1-a-first-call").is_some());
        for link in ["absent.md", "tutorial.md#absent", "#absent"] {
            assert_eq!(resolve(&index, link), None, "{link}");
        }
    }
}
