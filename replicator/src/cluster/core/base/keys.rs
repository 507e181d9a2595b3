//! The public halves of the keys that a member knows its cluster by. The members prove to each
//! other that they hold the *active* one, and it is replaced whenever a member is removed. The
//! driver keeps the secret halves.

/// The most keys that are remembered. Each removal adds one, or a few if it meets failovers.
const MOST_KEYS: usize = 64;

/// A cluster's keys as `tidepost id` would print them, oldest first. Those after the active one
/// have been offered as its successor.
#[derive(Debug, Clone)]
pub struct KnownKeys {
    keys: Vec<String>,
    /// The index of the active key.
    active: usize,
}

impl KnownKeys {
    /// The keys of a member that has only ever had this one.
    pub fn of(key: String) -> Self {
        Self { keys: vec![key], active: 0 }
    }

    pub(crate) fn active(&self) -> &String {
        &self.keys[self.active]
    }

    /// The keys before the active one.
    pub(crate) fn former(&self) -> &[String] {
        &self.keys[..self.active]
    }

    pub(crate) fn contains(&self, key: &str) -> bool {
        self.keys.iter().any(|each| each == key)
    }

    /// Adds a key that may become the active one. The oldest other key gives way to it.
    pub(crate) fn offer(&mut self, key: String) {
        if self.contains(&key) {
            return;
        }
        if self.keys.len() == MOST_KEYS {
            self.keys.remove(usize::from(self.active == 0));
            self.active = self.active.saturating_sub(1);
        }
        self.keys.push(key);
    }

    /// Makes an offered key the active one, and returns whether it was one. There is no way back.
    pub(crate) fn activate(&mut self, key: &str) -> bool {
        let found = self.keys.iter().position(|each| each == key).filter(|at| *at > self.active);
        self.active = found.unwrap_or(self.active);
        found.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_offered_key_becomes_active_and_the_active_one_is_never_forgotten() {
        let mut keys = KnownKeys::of("first".into());
        (0..2 * MOST_KEYS).for_each(|number| keys.offer(number.to_string()));
        assert_eq!(keys.active(), "first");
        assert!(!keys.activate("unknown") && !keys.activate("0"));
        assert!(keys.activate("100") && !keys.activate("first"));
        keys.offer("last".into());
        assert_eq!((keys.active().as_str(), keys.keys.len()), ("100", MOST_KEYS));
    }
}
