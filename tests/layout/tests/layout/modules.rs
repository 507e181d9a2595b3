//! Parses a crate into its modules: the names that each one binds, and the paths that it mentions.
//!
//! This is the first step of the check for import cycles between folders. Nothing is resolved here,
//! which is left to `imports.rs`, and files are read only through the function that the caller
//! gives. A name that is bound inside a function counts as bound in its module, and the arguments
//! of macros and attributes are searched for anything that looks like a path.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use proc_macro2::{TokenStream, TokenTree};
use syn::visit::{self, Visit};
use syn::{Ident, Item, ItemMod, UseTree};

/// A path as its segments, such as `["crate", "base", "text"]`.
pub(crate) type Segments = Vec<String>;

/// A crate's modules, by their paths from its root. The root's own path is empty.
pub(crate) type Modules = BTreeMap<Segments, Module>;

/// Gives the text of a file by its path within `src`, if the file exists.
pub(crate) type ReadFile<'a> = &'a dyn Fn(&Path) -> Option<String>;

/// One module, whether it has a file of its own or is written inline.
#[derive(Default)]
pub(crate) struct Module {
    /// The file that holds the module, within `src`.
    pub(crate) file: PathBuf,
    /// The names of the items that are defined here, apart from modules.
    pub(crate) items: Vec<String>,
    /// The names of the `macro_rules` that are defined here.
    pub(crate) macros: Vec<String>,
    /// Each name that a `use` binds, with the path that it stands for.
    pub(crate) uses: Vec<(String, Segments)>,
    /// The path before the `*` of each glob import.
    pub(crate) globs: Vec<Segments>,
    /// The paths that occur outside `use` declarations.
    pub(crate) mentions: Vec<Segments>,
    /// The macros that are called by a bare name, which needs no `use`.
    pub(crate) macro_calls: Vec<String>,
}

/// Parses `lib.rs` and every module below it. Panics on a file that is missing or is not Rust.
pub(crate) fn parse(read: ReadFile) -> Modules {
    let mut parser = Parser { read, modules: Modules::new(), current: Vec::new() };
    parser.parse_file("lib.rs".into());
    parser.modules
}

/// Walks the syntax of a crate, and enters each module where it is declared.
struct Parser<'a> {
    read: ReadFile<'a>,
    modules: Modules,
    /// The path of the module that is being walked.
    current: Segments,
}

impl Parser<'_> {
    fn module(&mut self) -> &mut Module {
        self.modules.entry(self.current.clone()).or_default()
    }

    fn parse_file(&mut self, file: PathBuf) {
        let text = (self.read)(&file).unwrap_or_else(|| panic!("{file:?} is missing"));
        let syntax = syn::parse_file(&text).unwrap_or_else(|error| panic!("{file:?}: {error}"));
        self.module().file = file;
        self.visit_file(&syntax);
    }

    /// Records each leaf of a `use` tree. `prefix` is the part of the path before the tree.
    fn add_use(&mut self, mut prefix: Segments, tree: &UseTree) {
        match tree {
            UseTree::Path(path) => {
                prefix.push(path.ident.to_string());
                self.add_use(prefix, &path.tree);
            }
            UseTree::Group(group) => {
                for tree in &group.items {
                    self.add_use(prefix.clone(), tree);
                }
            }
            UseTree::Glob(_) => self.module().globs.push(prefix),
            UseTree::Name(leaf) => self.bind(prefix, &leaf.ident, None),
            UseTree::Rename(leaf) => self.bind(prefix, &leaf.ident, Some(&leaf.rename)),
        }
    }

    fn bind(&mut self, mut path: Segments, leaf: &Ident, rename: Option<&Ident>) {
        if leaf != "self" {
            path.push(leaf.to_string());
        }
        if let Some(name) = rename.map(Ident::to_string).or(path.last().cloned()) {
            self.module().uses.push((name, path));
        }
    }
}

impl<'ast> Visit<'ast> for Parser<'_> {
    fn visit_item(&mut self, item: &'ast Item) {
        if let Item::Use(item) = item {
            return self.add_use(Vec::new(), &item.tree);
        }
        let name = name_of(item).map(Ident::to_string);
        if matches!(item, Item::Macro(_)) {
            self.module().macros.extend(name.clone());
        }
        self.module().items.extend(name);
        visit::visit_item(self, item);
    }

    fn visit_item_mod(&mut self, item: &'ast ItemMod) {
        let parent_file = self.module().file.clone();
        self.current.push(item.ident.to_string());
        if let Some((_, items)) = &item.content {
            self.module().file = parent_file;
            for item in items {
                self.visit_item(item);
            }
        } else {
            let stem: PathBuf = self.current.iter().collect();
            let flat = stem.with_extension("rs");
            let is_flat = (self.read)(&flat).is_some();
            self.parse_file(if is_flat { flat } else { stem.join("mod.rs") });
        }
        self.current.pop();
    }

    /// The path in `pub(in path)` imports nothing.
    fn visit_visibility(&mut self, _: &'ast syn::Visibility) {}

    fn visit_path(&mut self, path: &'ast syn::Path) {
        let segments = path.segments.iter().map(|segment| segment.ident.to_string());
        self.module().mentions.push(segments.collect());
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, call: &'ast syn::Macro) {
        self.module().macro_calls.extend(call.path.get_ident().map(Ident::to_string));
        self.visit_path(&call.path);
        self.module().mentions.extend(paths_in(call.tokens.clone()));
    }

    fn visit_meta_list(&mut self, list: &'ast syn::MetaList) {
        self.module().mentions.extend(paths_in(list.tokens.clone()));
    }
}

/// The name that an item other than a module defines.
fn name_of(item: &Item) -> Option<&Ident> {
    match item {
        Item::Const(item) => Some(&item.ident),
        Item::Enum(item) => Some(&item.ident),
        Item::Fn(item) => Some(&item.sig.ident),
        Item::Macro(item) => item.ident.as_ref(),
        Item::Static(item) => Some(&item.ident),
        Item::Struct(item) => Some(&item.ident),
        Item::Trait(item) => Some(&item.ident),
        Item::Type(item) => Some(&item.ident),
        Item::Union(item) => Some(&item.ident),
        _ => None,
    }
}

/// Finds the sequences of names joined by `::` in tokens whose grammar is not known.
fn paths_in(tokens: TokenStream) -> Vec<Segments> {
    let mut paths = Vec::new();
    let mut path = Segments::new();
    let mut colons = 0;
    for token in tokens {
        if matches!(&token, TokenTree::Punct(punct) if punct.as_char() == ':') {
            colons += 1;
            continue;
        }
        if colons != 2 || !matches!(token, TokenTree::Ident(_)) {
            paths.push(std::mem::take(&mut path));
        }
        colons = 0;
        match token {
            TokenTree::Ident(name) => path.push(name.to_string()),
            TokenTree::Group(group) => paths.extend(paths_in(group.stream())),
            TokenTree::Punct(_) | TokenTree::Literal(_) => {}
        }
    }
    paths.push(path);
    paths.retain(|path| path.len() > 1);
    paths
}
