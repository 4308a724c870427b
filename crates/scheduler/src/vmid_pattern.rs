//! A regular expression for VMIDs, which finds its next match without trying every number.

use std::{collections::HashSet, fmt, str::FromStr, sync::Arc};

use capve_proxmox::InvalidValue;
use regex_automata::{
    Anchored,
    dfa::{Automaton, StartKind, dense},
    util::{primitives::StateID, start},
};

use crate::Pattern;

/// The automaton's size limit. It bounds the memory and time that one annotation can cost.
const SIZE_LIMIT: usize = 1 << 20;
/// The length of the highest VMID.
const MOST_DIGITS: usize = 9;

/// A regular expression that may match anywhere in a VMID's digits.
#[derive(Clone)]
pub struct VmIdPattern {
    text: String,
    automaton: Arc<dense::DFA<Vec<u32>>>,
    start: StateID,
}

/// The automaton's state after the first digits of a number.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Prefix {
    state: StateID,
    has_matched: bool,
}

/// A search for the lowest match of one length.
struct Search<'a> {
    pattern: &'a VmIdPattern,
    /// Prefixes that cannot become a match, each with the number of digits left to add.
    dead_ends: HashSet<(Prefix, usize)>,
}

impl VmIdPattern {
    /// The lowest number from `first` on that matches.
    pub fn next_match(&self, first: u32) -> Option<u32> {
        let mut search = Search { pattern: self, dead_ends: HashSet::new() };
        let empty = Prefix { state: self.start, has_matched: false };
        let mut least = first.to_string();
        while least.len() <= MOST_DIGITS {
            if let Some(found) = search.complete(empty, 0, least.as_bytes()) {
                return Some(found);
            }
            least = format!("1{}", "0".repeat(least.len()));
        }
        None
    }
}

impl Search<'_> {
    /// The lowest match that begins with `number`, and goes on with digits no lower than `least`.
    fn complete(&mut self, prefix: Prefix, number: u32, least: &[u8]) -> Option<u32> {
        let automaton = &self.pattern.automaton;
        let Some((&lowest, rest)) = least.split_first() else {
            let matches_at_end = automaton.is_match_state(automaton.next_eoi_state(prefix.state));
            return (prefix.has_matched || matches_at_end).then_some(number);
        };
        if self.dead_ends.contains(&(prefix, least.len())) {
            return None;
        }
        for digit in lowest..=b'9' {
            let state = automaton.next_state(prefix.state, digit);
            let has_matched = prefix.has_matched || automaton.is_match_state(state);
            let rest = if digit == lowest { rest } else { &[b'0'; MOST_DIGITS][..rest.len()] };
            let longer = number * 10 + u32::from(digit - b'0');
            if let Some(found) = self.complete(Prefix { state, has_matched }, longer, rest) {
                return Some(found);
            }
        }
        if least.iter().all(|digit| *digit == b'0') {
            self.dead_ends.insert((prefix, least.len()));
        }
        None
    }
}

impl FromStr for VmIdPattern {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let too_complex = || InvalidValue::new(text, "a simple enough regular expression");
        let text = text.parse::<Pattern>()?.to_string();
        let mut config = dense::Config::new()
            .start_kind(StartKind::Unanchored)
            .accelerate(false)
            .unicode_word_boundary(true)
            .dfa_size_limit(Some(SIZE_LIMIT))
            .determinize_size_limit(Some(SIZE_LIMIT));
        for byte in (0..=u8::MAX).filter(|byte| !byte.is_ascii_digit()) {
            config = config.quit(byte, true);
        }
        let built = dense::Builder::new().configure(config).build(&text);
        let automaton = built.map_err(|_| too_complex())?;
        let start = automaton.start_state(&start::Config::new().anchored(Anchored::No));
        Ok(Self { start: start.map_err(|_| too_complex())?, automaton: automaton.into(), text })
    }
}

impl PartialEq for VmIdPattern {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

impl fmt::Display for VmIdPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text.fmt(f)
    }
}

impl fmt::Debug for VmIdPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn next_match(pattern: &str, first: u32) -> Option<u32> {
        pattern.parse::<VmIdPattern>().unwrap().next_match(first)
    }

    #[test]
    fn a_billion_numbers_are_ruled_out_without_trying_them() {
        assert_eq!(next_match("x", 100), None);
        assert_eq!(next_match(r"^\d{10}$", 100), None);
        assert_eq!(next_match("^98765432[13]$", 987_654_322), Some(987_654_323));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..Default::default() })]

        #[test]
        fn the_next_match_is_the_one_that_trying_every_number_finds(
            pattern in r"\^?([0-3]|\\d|\.|\[2-7\]|\(1\|20\)|5\*|0\?|\\b){1,4}\$?",
            first in 100..1200u32,
        ) {
            let plain: Pattern = pattern.parse().unwrap();
            let tried = (first..3000).find(|number| plain.matches(&number.to_string()));
            prop_assert_eq!(next_match(&pattern, first).filter(|number| *number < 3000), tried);
        }
    }
}
