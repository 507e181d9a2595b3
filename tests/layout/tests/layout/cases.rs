//! Tests of the check for import cycles between folders, on small crates that are given as text and
//! are parsed but never compiled.
//!
//! Every way in which Rust can name an item of another folder must count as an import, and what
//! only looks like one, such as a string or a doc link, must not. A cycle must be reported with an
//! import for each of its edges.

use std::path::Path;

use crate::imports::Import;
use crate::{cycles, imports, modules};

/// The imports of a crate that is given as the path and the text of each file.
fn imports_in(files: &[(&str, &str)]) -> Vec<Import> {
    let read = |wanted: &Path| {
        let (_, text) = files.iter().find(|(path, _)| Path::new(path) == wanted)?;
        Some(text.to_string())
    };
    imports::of(&modules::parse(&read))
}

fn cycles_in(files: &[(&str, &str)]) -> Vec<String> {
    cycles::find(&imports_in(files)).iter().map(ToString::to_string).collect()
}

/// The cycles of a crate in which `high` imports `low`, and `low/mod.rs` also holds `code`.
fn cycles_with(code: &str) -> Vec<String> {
    cycles_in(&[
        ("lib.rs", "mod high; mod low; pub use high::Top as Exported; pub use high::inner::*;"),
        ("high/mod.rs", "pub mod inner; use crate::low::Base; pub struct Top; make!(Made);"),
        ("high/inner.rs", "pub fn deep() {} macro_rules! shout { () => {} }"),
        ("low/mod.rs", &format!("pub struct Base; {code}")),
    ])
}

#[test]
fn a_cycle_is_reported_with_an_import_for_each_edge() {
    let cycles = cycles_in(&[
        ("lib.rs", "mod a; mod b; mod c;"),
        ("a/mod.rs", "use crate::b::B; pub struct A;"),
        ("b/mod.rs", "use crate::c::{C, D}; pub struct B;"),
        ("c/mod.rs", "use crate::a::A; pub struct C; pub struct D;"),
    ]);
    let expected = concat!(
        "  src/a -> src/b: a/mod.rs uses `crate::b::B` of b/mod.rs\n",
        "  src/b -> src/c: b/mod.rs uses `crate::c::C` of c/mod.rs (and 1 more)\n",
        "  src/c -> src/a: c/mod.rs uses `crate::a::A` of a/mod.rs\n",
    );
    assert_eq!(cycles, [expected]);
}

#[test]
fn every_way_to_name_an_item_closes_a_cycle() {
    for code in [
        "use crate::{high::{inner::{self as renamed}}};",
        "use super::high::*;",
        "use crate::Exported;",
        "use crate::deep;",
        "use crate::high::Made;",
        "fn f() { use crate::high::Top; }",
        "fn f() -> Vec<crate::high::Top> {}",
        "fn f() { super::high::inner::deep() }",
        "fn f() { crate::Exported::new() }",
        "fn f() { assert!(matches!(x, Some(crate::high::Top))) }",
        "fn f() { shout!() }",
        "macro_rules! m { () => { $crate::deep() } }",
        "#[route(body = crate::high::Top)] fn f() {}",
        "mod tests { use super::super::high::Top; }",
    ] {
        let cycles = cycles_with(code);
        assert_eq!(cycles.len(), 1, "{code}: {cycles:?}");
        assert!(cycles[0].contains("src/low -> src/high: low/mod.rs uses"), "{code}: {cycles:?}");
    }
}

#[test]
fn what_only_looks_like_an_import_closes_no_cycle() {
    for code in [
        "",
        "use other::high::Top;",
        "/// See [`crate::high::Top`].\nfn f() { let high = \"crate::high::Top\"; high }",
        "pub(in crate::high) fn f() {}",
        "mod tests { use super::*; fn f() -> Base {} }",
    ] {
        assert_eq!(cycles_with(code), [""; 0], "{code}");
    }
}

#[test]
fn a_subfolder_may_import_what_its_parent_re_exports_but_not_what_it_defines() {
    let with = |code| {
        cycles_in(&[
            ("lib.rs", "mod top;"),
            ("top/mod.rs", "mod own; mod shared; mod sub; pub use self::shared::Shared;"),
            ("top/own.rs", "pub struct Own;"),
            ("top/shared/mod.rs", "pub struct Shared;"),
            ("top/sub/mod.rs", code),
        ])
    };
    assert_eq!(with("use super::Shared;"), [""; 0]);
    let expected = concat!(
        "  src/top/sub -> src/top: top/sub/mod.rs uses `super::own::Own` of top/own.rs\n",
        "  src/top -> src/top/sub: a subfolder\n",
    );
    assert_eq!(with("use super::own::Own;"), [expected]);
}

#[test]
fn siblings_are_taken_with_all_that_is_below_them() {
    let cycles = cycles_in(&[
        ("lib.rs", "mod a; mod b;"),
        ("a/mod.rs", "pub mod x; pub mod y;"),
        ("a/x/mod.rs", "use crate::b::B;"),
        ("a/y/mod.rs", "pub struct Y;"),
        ("b/mod.rs", "use crate::a::y::Y; pub struct B;"),
    ]);
    assert_eq!(cycles.len(), 1, "{cycles:?}");
    assert!(cycles[0].starts_with("  src/a -> src/b: a/x/mod.rs"), "{cycles:?}");
}

#[test]
fn only_an_import_from_outside_a_folder_leaves_it() {
    let imports = imports_in(&[
        ("lib.rs", "mod base; mod schema;"),
        ("base.rs", "use crate::schema::Shape; pub struct Base;"),
        ("schema/mod.rs", "mod part; pub struct Shape;"),
        ("schema/part.rs", "use super::Shape; use crate::base::Base;"),
    ]);
    let leaving = imports.iter().filter(|import| import.leaves(Path::new("schema")));
    let paths: Vec<_> = leaving.map(|import| import.path.as_str()).collect();
    assert_eq!(paths, ["crate::base::Base"]);
}
