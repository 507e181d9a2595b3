//! Merkle trees, with which one signature covers many items and each item can be verified alone.
//!
//! A server that submits writes signs one tree for each batch of them. The server that orders the
//! writes signs one for all that it states about a transaction. A proof shows only that a leaf is
//! in the tree, not where, so each leaf must hash whatever fixes its own position. The shape of the
//! tree is part of the wire format.

use serde::{Deserialize, Serialize};

use super::codec::at_most;
use super::hash::{Domain, Fields, Hash};

/// The most hashes in a proof that is decoded. No tree that a server makes is deeper.
const DEPTH: usize = 32;

/// The sibling hashes on the path from one leaf to the root, from the bottom up.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Proof(#[serde(deserialize_with = "at_most::<DEPTH, _, _>")] Vec<Hash>);

impl Proof {
    /// The root of the tree in which this proof would place `leaf`. The caller checks that root
    /// against a signature.
    pub(crate) fn root(&self, leaf: Hash) -> Hash {
        self.0.iter().fold(leaf, |node, sibling| parent(&node, sibling))
    }
}

/// The hash of an inner node. The children are sorted, so a proof need not say which side each is
/// on.
fn parent(a: &Hash, b: &Hash) -> Hash {
    Fields::hashed_in(Domain::MerkleNode).hash(a.min(b)).hash(a.max(b)).finish()
}

/// A whole tree, with at least one leaf.
pub(crate) struct Tree {
    /// The nodes by height: the leaves first, and last the root alone. An odd node at the end of a
    /// level moves up unchanged.
    levels: Vec<Vec<Hash>>,
}

impl Tree {
    pub(crate) fn new(leaves: Vec<Hash>) -> Self {
        assert!(!leaves.is_empty(), "a tree needs a leaf");
        let mut levels = vec![leaves];
        while let Some(level) = levels.last().filter(|level| level.len() > 1) {
            let pairs = level.chunks(2);
            levels.push(
                pairs
                    .map(|pair| pair.get(1).map_or(pair[0], |right| parent(&pair[0], right)))
                    .collect(),
            );
        }
        Self { levels }
    }

    pub(crate) fn root(&self) -> Hash {
        self.levels[self.levels.len() - 1][0]
    }

    /// The proof for the leaf at this index.
    pub(crate) fn proof(&self, leaf: usize) -> Proof {
        assert!(leaf < self.levels[0].len(), "the leaf is in the tree");
        let levels = self.levels.iter().enumerate();
        Proof(
            levels.filter_map(|(height, level)| level.get((leaf >> height) ^ 1).copied()).collect(),
        )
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
