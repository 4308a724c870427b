//! A node's processor, and what a guest needs of it.

use std::collections::BTreeSet;

/// The flags that each built-in level adds to the one before (`QemuServer/CPUConfig.pm`), as
/// `/proc/cpuinfo` spells them.
const LEVELS: [(&str, &str); 4] = [
    ("x86-64-v2", "pni popcnt sse4_1 sse4_2 ssse3"),
    ("x86-64-v2-AES", "aes"),
    ("x86-64-v3", "abm avx avx2 bmi1 bmi2 f16c fma movbe xsave"),
    ("x86-64-v4", "avx512bw avx512cd avx512dq avx512f avx512vl"),
];
const BASE_FLAGS: &str = "cx16 fpu lahf_lm lm nx sse sse2 vmx";

/// A node's processor, as `/proc/cpuinfo` describes it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cpu {
    pub vendor: String,
    pub model: String,
    pub flags: BTreeSet<String>,
}

/// A processor that runs every level up to `x86-64-v4`.
impl Default for Cpu {
    fn default() -> Self {
        let lists = LEVELS.into_iter().map(|(_, flags)| flags).chain([BASE_FLAGS]);
        Self {
            vendor: "GenuineIntel".to_owned(),
            model: "Intel(R) Xeon(R) Gold 6338 CPU @ 2.00GHz".to_owned(),
            flags: lists.flat_map(|list| list.split(' ')).map(String::from).collect(),
        }
    }
}

impl Cpu {
    /// The same processor, without `flags`.
    pub fn without(mut self, flags: &[&str]) -> Self {
        self.flags.retain(|flag| !flags.contains(&flag.as_str()));
        self
    }

    /// Whether it has the flags of the CPU type `name`. Only the `x86-64-v*` types need any here.
    pub(crate) fn supports(&self, name: &str) -> bool {
        let levels = LEVELS.iter().position(|(level, _)| *level == name).map_or(0, |at| at + 1);
        let mut needed = LEVELS[..levels].iter().flat_map(|(_, flags)| flags.split(' '));
        needed.all(|flag| self.flags.contains(flag))
    }

    /// Whether a guest that was given all of `other` can go on running here.
    pub(crate) fn can_replace(&self, other: &Self) -> bool {
        self.vendor == other.vendor && self.flags.is_superset(&other.flags)
    }
}
