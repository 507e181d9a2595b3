//! Follows the paths in a parsed crate to the files that define what they name.
//!
//! Re-exports, renames and globs are seen through, so an item belongs to the same file by whichever
//! path it is reached. A path into another crate resolves to nothing. The result is the list of
//! imports in which `cycles.rs` looks for cycles between folders. Nothing here reads a file.

use std::collections::BTreeSet;
use std::fmt;
use std::path::{Path, PathBuf};

use crate::modules::{Module, Modules, Segments};

/// One file's use of something that another file of the crate defines.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Import {
    /// The importing file, within `src`.
    pub(crate) from: PathBuf,
    /// The defining file, within `src`.
    pub(crate) to: PathBuf,
    /// The path as the importing file writes it.
    pub(crate) path: String,
}

impl Import {
    /// Whether the import goes from inside `folder` to outside it.
    pub(crate) fn leaves(&self, folder: &Path) -> bool {
        self.from.starts_with(folder) && !self.to.starts_with(folder)
    }
}

impl fmt::Display for Import {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} uses `{}` of {}", self.from.display(), self.path, self.to.display())
    }
}

/// All imports between the files of a crate, sorted and without repeats.
pub(crate) fn of(modules: &Modules) -> Vec<Import> {
    let mut imports = BTreeSet::new();
    for (name, module) in modules {
        for (path, target) in targets_of(modules, name, module) {
            let (Target::Module(defining) | Target::ItemIn(defining)) = target;
            let to = modules[&defining].file.clone();
            if to != module.file {
                imports.insert(Import { from: module.file.clone(), to, path });
            }
        }
    }
    imports.into_iter().collect()
}

/// What a path names.
enum Target {
    /// The module with this path.
    Module(Segments),
    /// An item, or a part of one such as a variant, in the module with this path.
    ItemIn(Segments),
}

/// Everything in the crate that one module names, each with the path that it writes.
fn targets_of(modules: &Modules, name: &Segments, module: &Module) -> Vec<(String, Target)> {
    let mut resolver = Resolver { modules, pending: Vec::new() };
    let mut found = Vec::new();
    for path in module.uses.iter().map(|(_, path)| path).chain(&module.globs) {
        let targets = resolver.resolve(name, path);
        found.extend(targets.into_iter().map(|target| (path.join("::"), target)));
    }
    for path in module.mentions.iter().collect::<BTreeSet<_>>() {
        let mut targets = resolver.resolve(name, path);
        // Code cannot mention a module by itself, so a path that resolves to one is really a
        // variable with the module's name.
        targets.retain(|target| matches!(target, Target::ItemIn(_)));
        found.extend(targets.into_iter().map(|target| (path.join("::"), target)));
    }
    for call in module.macro_calls.iter().collect::<BTreeSet<_>>() {
        // A `macro_rules` macro can be called with no `use`, so one that is not bound here is
        // looked for in every module.
        if resolver.look_up(name, call).is_empty() {
            let defining = modules.iter().filter(|(_, other)| other.macros.contains(call));
            found.extend(
                defining.map(|(other, _)| (format!("{call}!"), Target::ItemIn(other.clone()))),
            );
        }
    }
    found
}

/// Resolves paths. A name may have several targets, since a module and a function can share one.
struct Resolver<'a> {
    modules: &'a Modules,
    /// The look-ups that are under way, as module and name. Meeting one again ends a loop of globs.
    pending: Vec<(Segments, String)>,
}

impl Resolver<'_> {
    /// What `path` names when it is written in the module `from`.
    fn resolve(&mut self, from: &Segments, path: &[String]) -> Vec<Target> {
        let mut targets = vec![Target::Module(from.clone())];
        for (index, segment) in path.iter().enumerate() {
            let is_module = |target: &Target| matches!(target, Target::Module(_));
            if !targets.iter().any(is_module) {
                break;
            }
            let mut next = Vec::new();
            for target in targets {
                let Target::Module(module) = target else { continue };
                let found = self.step(&module, segment);
                // A name that is not found in a module of this crate is that of an item which a
                // macro has made there, unless the module imports the name from another crate.
                if found.is_empty() && index > 0 && !self.imports(&module, segment) {
                    next.push(Target::ItemIn(module));
                }
                next.extend(found);
            }
            targets = next;
        }
        targets
    }

    /// Whether a `use` in `module` binds `name`.
    fn imports(&self, module: &Segments, name: &str) -> bool {
        self.modules[module].uses.iter().any(|(bound, _)| bound == name)
    }

    /// What one segment of a path names, when the segments before it lead to `module`.
    fn step(&mut self, module: &Segments, segment: &str) -> Vec<Target> {
        match segment {
            "crate" => vec![Target::Module(Vec::new())],
            "self" => vec![Target::Module(module.clone())],
            "super" => vec![Target::Module(module[..module.len().saturating_sub(1)].to_vec())],
            name => self.look_up(module, name),
        }
    }

    /// What `name` is bound to in `module`. As in Rust, globs count only if nothing else binds it.
    fn look_up(&mut self, module: &Segments, name: &str) -> Vec<Target> {
        let scope = &self.modules[module];
        let mut found = Vec::new();
        let child = [module.as_slice(), &[name.to_owned()]].concat();
        if self.modules.contains_key(&child) {
            found.push(Target::Module(child));
        }
        if scope.items.iter().any(|item| item == name) {
            found.push(Target::ItemIn(module.clone()));
        }
        let look_up = (module.clone(), name.to_owned());
        if self.pending.contains(&look_up) {
            return found;
        }
        self.pending.push(look_up);
        for (_, path) in scope.uses.iter().filter(|(bound, _)| bound == name) {
            found.extend(self.resolve(module, path));
        }
        if found.is_empty() && !self.imports(module, name) {
            for glob in &scope.globs {
                for target in self.resolve(module, glob) {
                    if let Target::Module(source) = target {
                        found.extend(self.look_up(&source, name));
                    }
                }
            }
        }
        self.pending.pop();
        found
    }
}
