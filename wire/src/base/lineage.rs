//! The keys that a server has had, each signed for by the next.
//!
//! A step that both keys signed moves a peer's pin. One that only the new key signed, after a loss, moves nothing:
//! it tells whoever has pinned the new key which older ones its history is under.

use serde::{Deserialize, Serialize};

use super::codec::at_most;
use super::hash::Fields;
use super::key::{PublicKey, SecretKey, Signature};
use super::limits;
use super::name::ServerName;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Succession {
    old: PublicKey,
    new: PublicKey,
    by_old: Option<Signature>,
    by_new: Signature,
}

fn signed(context: &str, name: &ServerName, old: &PublicKey, new: &PublicKey) -> Fields {
    Fields::signed_as(context).text(name.as_str()).bytes(old.as_bytes()).bytes(new.as_bytes())
}

const HANDS_ON: &str = "tidepost 1 next key";
const TAKES_OVER: &str = "tidepost 1 former key";

impl Succession {
    fn is_claimed(&self, name: &ServerName) -> bool {
        self.new.verify(&signed(TAKES_OVER, name, &self.old, &self.new), &self.by_new).is_ok()
    }

    fn is_handed_on(&self, name: &ServerName) -> bool {
        self.by_old
            .is_some_and(|by_old| self.old.verify(&signed(HANDS_ON, name, &self.old, &self.new), &by_old).is_ok())
    }
}

/// The steps from one server's former keys to its present one, oldest first. It holds no name and no secret.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lineage(#[serde(deserialize_with = "at_most::<{ limits::FORMER_KEYS }, _, _>")] Vec<Succession>);

/// What a lineage proves to someone who has pinned one of its keys.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Descent {
    pub present: PublicKey,
    /// The keys that have handed on to another.
    pub superseded: Vec<PublicKey>,
    /// All that came before it, newest first.
    pub former: Vec<PublicKey>,
    /// The steps that hold.
    pub proof: Lineage,
}

impl Lineage {
    pub fn steps(&self) -> usize {
        self.0.len()
    }

    pub fn mentions(&self, key: &PublicKey) -> bool {
        self.0.iter().any(|step| step.old == *key || step.new == *key)
    }

    /// Whether it has every step of `other`.
    pub fn includes(&self, other: &Self) -> bool {
        other.0.iter().all(|step| self.0.contains(step))
    }

    /// Adds the steps that it lacks. The oldest give way if there are too many.
    pub fn merge(&mut self, other: &Self) {
        let mut steps: Vec<_> = self.0.drain(..).filter(|step| !other.0.contains(step)).collect();
        steps.extend(other.0.iter().cloned());
        self.0 = steps.split_off(steps.len().saturating_sub(limits::FORMER_KEYS));
    }

    /// Adds a step to `new` from `old`, which signs it too if it is at hand.
    pub(crate) fn extend(
        &mut self,
        name: &ServerName,
        (old, secret): (PublicKey, Option<&SecretKey>),
        new: &SecretKey,
    ) {
        let by_old = secret.map(|secret| secret.sign(&signed(HANDS_ON, name, &old, &new.public())));
        let by_new = new.sign(&signed(TAKES_OVER, name, &old, &new.public()));
        self.merge(&Self(vec![Succession { old, new: new.public(), by_old, by_new }]));
    }

    /// All other keys that one of the `known` ones has handed on to, at any remove and on any branch.
    pub fn heirs(&self, name: &ServerName, known: &[PublicKey]) -> Vec<PublicKey> {
        let mut keys = known.to_vec();
        let leads_on = |keys: &[_], step: &Succession| {
            step.by_old.is_some() && keys.contains(&step.old) && !keys.contains(&step.new)
        };
        while let Some(step) = self.0.iter().find(|step| leads_on(&keys, step)).filter(|step| step.is_handed_on(name)) {
            keys.push(step.new);
        }
        keys.split_off(known.len())
    }

    /// Each way ends at the first signature that fails, so a forged lineage costs little to refuse.
    pub fn descent(&self, name: &ServerName, pinned: PublicKey) -> Descent {
        let (mut present, mut superseded) = (pinned, Vec::new());
        while let Some(step) = self.0.iter().find(|step| step.old == present && step.by_old.is_some())
            && step.new != present
            && !superseded.contains(&step.new)
            && step.is_handed_on(name)
            && step.is_claimed(name)
        {
            superseded.push(std::mem::replace(&mut present, step.new));
        }
        let (mut keys, mut holds) = (vec![present], vec![false; self.0.len()]);
        while let Some(n) = (0..self.0.len()).rfind(|n| !holds[*n] && keys.contains(&self.0[*n].new))
            && let step = &self.0[n]
            && step.is_claimed(name)
            && (step.by_old.is_none() || step.is_handed_on(name))
        {
            holds[n] = true;
            superseded.extend(step.by_old.map(|_| step.old).filter(|old| *old != present && !superseded.contains(old)));
            keys.extend(Some(step.old).filter(|old| !keys.contains(old)));
        }
        let proof = Self(self.0.iter().zip(holds).filter(|(_, holds)| *holds).map(|(step, _)| step.clone()).collect());
        Descent { present, superseded, former: keys.split_off(1), proof }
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
        let third = SecretKey::from_pem(&second.rotated(&north(), [3; 32]).to_pem().replace('\n', "\r\n")).unwrap();
        let descent = third.lineage().descent(&north(), first.public());
        assert_eq!((descent.present, descent.former), (third.public(), vec![second.public(), first.public()]));
        assert_eq!(third.lineage().descent(&north(), third.public()).former.len(), 2);
        assert_eq!(third.lineage().descent(&"south".parse().unwrap(), first.public()).present, first.public());
    }

    #[test]
    fn a_new_key_alone_names_the_old_one_and_moves_no_pin() {
        let (victim, thief) = (SecretKey::from_seed([1; 32]), SecretKey::from_seed([2; 32]));
        let mut lineage = thief.lineage_from(&north(), &[victim.public()]);
        assert_eq!(lineage.descent(&north(), thief.public()).former, [victim.public()]);
        assert_eq!(lineage.descent(&north(), victim.public()).present, victim.public());
        lineage.0[0].by_old = Some(lineage.0[0].by_new);
        assert_eq!(lineage.descent(&north(), victim.public()).present, victim.public());
    }
}
