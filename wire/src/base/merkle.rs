//! Merkle trees, so that one signature covers many items and each can be shown without the others.

use serde::{Deserialize, Serialize};

use super::codec::at_most;
use super::hash::{Domain, Fields, Hash};

/// No tree that we make is deeper.
const DEPTH: usize = 32;

/// The siblings on the way from one leaf to the root.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Proof(#[serde(deserialize_with = "at_most::<DEPTH, _, _>")] Vec<Hash>);

impl Proof {
    pub(crate) fn root(&self, leaf: Hash) -> Hash {
        self.0.iter().fold(leaf, |node, sibling| parent(&node, sibling))
    }
}

/// The children are sorted, so a proof need not say which side each is on. Leaves state their own
/// place, so the tree does not have to.
fn parent(a: &Hash, b: &Hash) -> Hash {
    Fields::hashed_in(Domain::MerkleNode).hash(a.min(b)).hash(a.max(b)).finish()
}

pub(crate) struct Tree {
    /// The leaves first, the root last.
    levels: Vec<Vec<Hash>>,
}

impl Tree {
    pub(crate) fn new(leaves: Vec<Hash>) -> Self {
        assert!(!leaves.is_empty(), "a tree needs a leaf");
        let mut levels = vec![leaves];
        while let Some(level) = levels.last().filter(|level| level.len() > 1) {
            let pairs = level.chunks(2);
            levels.push(pairs.map(|pair| pair.get(1).map_or(pair[0], |right| parent(&pair[0], right))).collect());
        }
        Self { levels }
    }

    pub(crate) fn root(&self) -> Hash {
        self.levels[self.levels.len() - 1][0]
    }

    pub(crate) fn proof(&self, leaf: usize) -> Proof {
        let levels = self.levels.iter().enumerate();
        Proof(levels.filter_map(|(height, level)| level.get((leaf >> height) ^ 1).copied()).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_leaf_and_no_other_reaches_the_root() {
        for size in 1..=17u8 {
            let leaves: Vec<_> = (0..size).map(|n| Hash::of(&[n])).collect();
            let tree = Tree::new(leaves.clone());
            for (n, leaf) in leaves.into_iter().enumerate() {
                assert_eq!(tree.proof(n).root(leaf), tree.root());
                assert_ne!(tree.proof(n).root(Hash::of(b"other")), tree.root());
            }
        }
    }
}
