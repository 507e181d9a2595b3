//! A server's lineage: the signed chain of its key rotations, and what a peer may conclude from it.
//!
//! A peer pins a server's public key. A step that both the old and the new key signed moves that
//! pin to the new key. A step that only the new key signed, because the old one was lost, never
//! moves a pin: it only tells someone who already trusts the new key which older keys signed the
//! server's history. Lineages come from untrusted peers, so only [`Lineage::key_history`] and
//! [`Lineage::successors`], which check signatures, prove anything.

use serde::{Deserialize, Serialize};

use super::codec::at_most;
use super::hash::Fields;
use super::key::{PublicKey, SecretKey, Signature};
use super::limits;
use super::name::ServerName;

/// One step from an old key to a new one.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Succession {
    old: PublicKey,
    new: PublicKey,
    /// The old key's signature that names its successor. Absent if the old key was lost.
    by_old: Option<Signature>,
    /// The new key's signature that names its predecessor.
    by_new: Signature,
}

/// The bytes that one key signs for a step. They include the server's name, so a step cannot be
/// replayed for another server.
fn signed(context: &str, name: &ServerName, old: &PublicKey, new: &PublicKey) -> Fields {
    Fields::signed_as(context).text(name.as_str()).bytes(old.as_bytes()).bytes(new.as_bytes())
}

/// The context of the old key's signature on a step.
const OLD_KEY_CONTEXT: &str = "tidepost 1 next key";
/// The context of the new key's signature on a step.
const NEW_KEY_CONTEXT: &str = "tidepost 1 former key";

impl Succession {
    fn is_signed_by_new(&self, name: &ServerName) -> bool {
        self.new.verify(&signed(NEW_KEY_CONTEXT, name, &self.old, &self.new), &self.by_new).is_ok()
    }

    fn is_signed_by_old(&self, name: &ServerName) -> bool {
        self.by_old.is_some_and(|by_old| {
            self.old.verify(&signed(OLD_KEY_CONTEXT, name, &self.old, &self.new), &by_old).is_ok()
        })
    }
}

/// The steps from one server's former keys to its present one, oldest first. It holds no name and
/// no secret.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lineage(
    #[serde(deserialize_with = "at_most::<{ limits::FORMER_KEYS }, _, _>")] Vec<Succession>,
);

/// What a lineage proves to someone who has pinned one of its keys.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct KeyHistory {
    /// The key to which the pin moves. It is the pinned key itself if no valid step leads on.
    pub present: PublicKey,
    /// The keys that have signed for a successor.
    pub superseded: Vec<PublicKey>,
    /// All the keys that came before `present`, newest first.
    pub former: Vec<PublicKey>,
    /// The steps that lead to `present` and whose signatures are valid.
    pub proof: Lineage,
}

impl Lineage {
    pub fn steps(&self) -> usize {
        self.0.len()
    }

    /// Whether any step names `key`. No signature is checked.
    pub fn mentions(&self, key: &PublicKey) -> bool {
        self.0.iter().any(|step| step.old == *key || step.new == *key)
    }

    /// Whether this lineage has every step of `other`.
    pub fn includes(&self, other: &Self) -> bool {
        other.0.iter().all(|step| self.0.contains(step))
    }

    /// Adds the steps of `other` at the end, without duplicates. If there are then too many steps,
    /// the oldest are dropped.
    pub fn merge(&mut self, other: &Self) {
        let mut steps: Vec<_> = self.0.drain(..).filter(|step| !other.0.contains(step)).collect();
        steps.extend(other.0.iter().cloned());
        self.0 = steps.split_off(steps.len().saturating_sub(limits::FORMER_KEYS));
    }

    /// Adds a step from `old` to `new`. The old key signs it too if its secret is given.
    pub(crate) fn add_step(
        &mut self,
        name: &ServerName,
        old: PublicKey,
        old_secret: Option<&SecretKey>,
        new: &SecretKey,
    ) {
        let by_old = old_secret
            .map(|secret| secret.sign(&signed(OLD_KEY_CONTEXT, name, &old, &new.public())));
        let by_new = new.sign(&signed(NEW_KEY_CONTEXT, name, &old, &new.public()));
        self.merge(&Self(vec![Succession { old, new: new.public(), by_old, by_new }]));
    }

    /// The keys, other than the `known` ones, that a known key has signed for as its successor,
    /// directly or through other steps, and on any branch.
    pub fn successors(&self, name: &ServerName, known: &[PublicKey]) -> Vec<PublicKey> {
        let mut keys = known.to_vec();
        let leads_on = |keys: &[_], step: &Succession| {
            step.by_old.is_some() && keys.contains(&step.old) && !keys.contains(&step.new)
        };
        while let Some(step) = self
            .0
            .iter()
            .find(|step| leads_on(&keys, step))
            .filter(|step| step.is_signed_by_old(name))
        {
            keys.push(step.new);
        }
        keys.split_off(known.len())
    }

    /// Whether some step is from a key that was lost. No signature is checked.
    pub fn has_lost_key(&self) -> bool {
        self.0.iter().any(|step| step.by_old.is_none())
    }

    /// The newest key, if it names `pinned` among the keys that came before it. Anyone can make a
    /// key that does, so this is only a claim, for an operator to check.
    pub fn claimant(&self, name: &ServerName, pinned: &PublicKey) -> Option<PublicKey> {
        let newest = self.0.last()?.new;
        let history = (newest != *pinned).then(|| self.key_history(name, newest))?;
        history.former.contains(pinned).then_some(history.present)
    }

    /// Works out the present and former keys of the server `name`, for a peer that trusts `pinned`.
    ///
    /// The walks forwards and backwards each stop at the first bad signature, so a forged lineage
    /// costs little to refuse.
    pub fn key_history(&self, name: &ServerName, pinned: PublicKey) -> KeyHistory {
        // Forwards from the pin, along steps that both keys signed.
        let mut present = pinned;
        let mut superseded = Vec::new();
        while let Some(step) =
            self.0.iter().find(|step| step.old == present && step.by_old.is_some())
            && step.new != present
            && !superseded.contains(&step.new)
            && step.is_signed_by_old(name)
            && step.is_signed_by_new(name)
        {
            superseded.push(present);
            present = step.new;
        }

        // Backwards from the present key, where the newer key's signature is enough.
        let mut keys = vec![present];
        let mut is_valid = vec![false; self.0.len()];
        while let Some(n) =
            (0..self.0.len()).rfind(|n| !is_valid[*n] && keys.contains(&self.0[*n].new))
            && let step = &self.0[n]
            && step.is_signed_by_new(name)
            && (step.by_old.is_none() || step.is_signed_by_old(name))
        {
            is_valid[n] = true;
            if step.by_old.is_some() && step.old != present && !superseded.contains(&step.old) {
                superseded.push(step.old);
            }
            if !keys.contains(&step.old) {
                keys.push(step.old);
            }
        }

        let valid = self.0.iter().zip(is_valid).filter(|(_, is_valid)| *is_valid);
        let proof = Self(valid.map(|(step, _)| step.clone()).collect());
        KeyHistory { present, superseded, former: keys.split_off(1), proof }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn north() -> ServerName {
        "north".parse().unwrap()
    }

    #[test]
    fn a_pin_follows_the_rotations_of_its_own_server_only() {
        let first = SecretKey::from_seed([1; 32]);
        let second = first.rotated(&north(), [2; 32]);
        let third =
            SecretKey::from_pem(&second.rotated(&north(), [3; 32]).to_pem().replace('\n', "\r\n"))
                .unwrap();
        let descent = third.lineage().key_history(&north(), first.public());
        assert_eq!(
            (descent.present, descent.former),
            (third.public(), vec![second.public(), first.public()])
        );
        assert_eq!(third.lineage().key_history(&north(), third.public()).former.len(), 2);
        assert_eq!(
            third.lineage().key_history(&"south".parse().unwrap(), first.public()).present,
            first.public()
        );
    }

    #[test]
    fn a_new_key_alone_names_the_old_one_and_moves_no_pin() {
        let victim = SecretKey::from_seed([1; 32]);
        let thief = SecretKey::from_seed([2; 32]);
        let mut lineage = thief.lineage_from(&north(), &[victim.public()]);
        assert_eq!(lineage.key_history(&north(), thief.public()).former, [victim.public()]);
        assert_eq!(lineage.key_history(&north(), victim.public()).present, victim.public());
        lineage.0[0].by_old = Some(lineage.0[0].by_new);
        assert_eq!(lineage.key_history(&north(), victim.public()).present, victim.public());
    }
}
