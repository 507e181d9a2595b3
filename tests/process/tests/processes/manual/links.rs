//! Checks the links of the manual's pages. Each link within the source tree must lead to its file,
//! its heading and the Rust item that it names, and the README must list every page.

use std::fs;
use std::path::{Path, PathBuf};

use super::markdown::{Link, Page, root};

/// The pages in a folder, as paths from the root of the source tree.
fn pages_in(folder: &str) -> Vec<PathBuf> {
    let names = fs::read_dir(root().join(folder)).unwrap().map(|entry| entry.unwrap().file_name());
    names.map(|name| Path::new(folder).join(name)).filter(|path| is_a(path, "md")).collect()
}

fn is_a(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|own| own == extension)
}

#[test]
fn every_link_leads_to_its_file_its_heading_and_the_item_that_it_names() {
    let (mut checked, mut faults) = (0, Vec::new());
    for page in [pages_in(""), pages_in("docs")].concat() {
        for link in Page::read(&page).links.iter().filter(|link| !link.target.contains("://")) {
            checked += 1;
            faults.extend(
                fault(&page, link)
                    .map(|fault| format!("{}: {}: {fault}", page.display(), link.target)),
            );
        }
    }
    assert!(
        checked > 0 && faults.is_empty(),
        "of {checked} links, these are wrong:\n{}",
        faults.join("\n")
    );
}

fn fault(page: &Path, link: &Link) -> Option<String> {
    let (file, anchor) = link.target.split_once('#').unwrap_or((&link.target, ""));
    let path = root().join(if file.is_empty() { page.into() } else { page.with_file_name(file) });
    if !path.exists() {
        return Some("there is no such file".into());
    }
    if !anchor.is_empty() && !Page::read(&path).anchors.iter().any(|known| known == anchor) {
        return Some("there is no such heading".into());
    }
    // Link text that names a Rust item, such as `Outbox::enqueue`, and is not a path.
    let item =
        link.code.as_deref().filter(|code| is_a(&path, "rs") && !code.contains(['/', '.']))?;
    let (source, name) = (fs::read_to_string(&path).unwrap(), item.rsplit("::").next()?);
    let words: Vec<_> = source.split(|c: char| !c.is_alphanumeric() && c != '_').collect();
    let kinds = ["fn", "struct", "enum", "trait", "type", "const"];
    let is_defined = words.windows(2).any(|pair| kinds.contains(&pair[0]) && pair[1] == name);
    (!is_defined).then(|| format!("`{item}` is not defined there"))
}

#[test]
fn the_readme_lists_every_page() {
    let links = Page::read("README.md").links;
    let mut unlisted = pages_in("docs");
    unlisted.retain(|page| !links.iter().any(|link| Path::new(&link.target) == page));
    assert!(unlisted.is_empty(), "README.md does not link to {unlisted:?}");
}
