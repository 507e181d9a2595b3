//! Checks that the folders of `wire`, `queues`, `replicator` and `ops` import each other in one
//! direction only, and that `ops/src/schema` imports nothing else of its crate.
//!
//! `modules` parses a crate, `imports` follows each path in it to the file that defines the item,
//! and `cycles` states the rule. `cases` tests the check itself. The sources are only read, so none
//! of those crates has to be built. Unit tests count like any other code. A method call names no
//! path, and so is not seen.

mod cases;
mod cycles;
mod imports;
mod modules;

use std::path::Path;
use std::{env, fs};

use self::imports::Import;

/// The imports between the files of the crate in the workspace's folder `name`.
fn imports_of(name: &str) -> Vec<Import> {
    let here = env::current_dir().unwrap();
    let mut sources = here.ancestors().map(|dir| dir.join(name).join("src"));
    let src = sources.find(|src| src.is_dir()).expect("run this inside the workspace");
    let imports = imports::of(&modules::parse(&|file| fs::read_to_string(src.join(file)).ok()));
    assert!(!imports.is_empty(), "no import was found in {name}, so nothing was checked");
    imports
}

fn assert_no_cycles(name: &str) {
    let cycles = cycles::find(&imports_of(name));
    let report: String = cycles.iter().map(|cycle| format!("\n{cycle}")).collect();
    assert!(cycles.is_empty(), "folders in {name}/src import each other:\n{report}");
}

#[test]
fn wire_has_no_cycles() {
    assert_no_cycles("wire");
}

#[test]
fn queues_has_no_cycles() {
    assert_no_cycles("queues");
}

#[test]
fn replicator_has_no_cycles() {
    assert_no_cycles("replicator");
}

#[test]
fn ops_has_no_cycles() {
    assert_no_cycles("ops");
}

#[test]
fn the_json_shapes_import_nothing_else_of_ops() {
    let imports = imports_of("ops");
    let schema = Path::new("schema");
    assert!(imports.iter().any(|import| import.from.starts_with(schema)), "ops/src/schema is gone");
    let outward = imports.iter().filter(|import| import.leaves(schema));
    let report: String = outward.map(|import| format!("\n  {import}")).collect();
    assert!(report.is_empty(), "ops/src/schema imports from the rest of ops:{report}");
}
