//! The rule for imports between folders, and the search for the cycles that break it. The search
//! takes a crate's imports as a list, and reads no files.
//!
//! A folder depends on its subfolders, because it declares them. So a subfolder may not import what
//! the files of any folder above it define. Sibling folders, each taken with all that is below it,
//! must import each other in one direction only. The files of one folder may import each other.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fmt;
use std::path::{Path, PathBuf};

use crate::imports::Import;

/// For each folder, the folders that it depends on, each with the imports that make it so.
type Graph = BTreeMap<PathBuf, BTreeMap<PathBuf, Vec<Import>>>;

/// Folders that depend on each other. The last edge ends where the first begins.
pub(crate) struct Cycle(Vec<Edge>);

/// One folder's dependence on another.
struct Edge {
    from: PathBuf,
    to: PathBuf,
    /// Empty if `to` is a subfolder of `from`, which needs no import.
    imports: Vec<Import>,
}

impl fmt::Display for Cycle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Edge { from, to, imports } in &self.0 {
            write!(f, "  src/{} -> src/{}: ", from.display(), to.display())?;
            match imports.as_slice() {
                [] => writeln!(f, "a subfolder")?,
                [only] => writeln!(f, "{only}")?,
                [first, rest @ ..] => writeln!(f, "{first} (and {} more)", rest.len())?,
            }
        }
        Ok(())
    }
}

/// Finds short cycles, until every edge that lies on any cycle is in one of them.
pub(crate) fn find(imports: &[Import]) -> Vec<Cycle> {
    let mut cycles = Vec::new();
    let graph = graph_of(imports);
    let mut reported = BTreeSet::new();
    for (from, edges) in &graph {
        for (to, imports) in edges {
            // An import from a parent folder is a cycle by itself, since the parent declares the
            // subfolder.
            if from.starts_with(to) {
                let up = Edge { from: from.clone(), to: to.clone(), imports: imports.clone() };
                let down = Edge { from: to.clone(), to: from.clone(), imports: Vec::new() };
                cycles.push(Cycle(vec![up, down]));
                continue;
            }
            if reported.contains(&(from, to)) {
                continue;
            }
            let Some(mut folders) = shortest_path(&graph, to, from) else { continue };
            folders.insert(0, from);
            let mut cycle = Vec::new();
            for (&from, &to) in folders.iter().zip(&folders[1..]) {
                reported.insert((from, to));
                let imports = graph[from][to].clone();
                cycle.push(Edge { from: from.clone(), to: to.clone(), imports });
            }
            cycles.push(Cycle(cycle));
        }
    }
    cycles
}

/// Turns each import into an edge between two sibling folders, or from a folder to its parent.
/// Imports within a folder, or down into its subfolders, are always allowed and are left out.
fn graph_of(imports: &[Import]) -> Graph {
    let mut graph = Graph::new();
    for import in imports {
        let from = import.from.parent().expect("a file is in a folder");
        let to = import.to.parent().expect("a file is in a folder");
        if to.starts_with(from) {
            continue;
        }
        let shared = from.iter().zip(to).take_while(|(ours, theirs)| ours == theirs).count();
        let branch = |folder: &Path| folder.iter().take(shared + 1).collect::<PathBuf>();
        let edges = graph.entry(branch(from)).or_default();
        edges.entry(branch(to)).or_default().push(import.clone());
    }
    graph
}

/// The folders on a shortest way from `start` to `end`, both included.
fn shortest_path<'a>(graph: &'a Graph, start: &'a PathBuf, end: &Path) -> Option<Vec<&'a PathBuf>> {
    let mut seen = BTreeSet::from([start]);
    let mut paths = VecDeque::from([vec![start]]);
    while let Some(path) = paths.pop_front() {
        let last = path[path.len() - 1];
        if last == end {
            return Some(path);
        }
        for next in graph.get(last).into_iter().flat_map(BTreeMap::keys) {
            if seen.insert(next) {
                paths.push_back([path.as_slice(), &[next]].concat());
            }
        }
    }
    None
}
