//! Reads text files as people's editors and shells save them.

use std::{fs, io, path::Path};

use anyhow::{Context, Result};
use encoding_rs::UTF_8;

/// The text at `path`, or with `-` on standard input, with no byte order mark.
pub fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    let read = match path == Path::new("-") {
        true => io::copy(&mut io::stdin(), &mut bytes),
        false => fs::File::open(path).and_then(|mut file| io::copy(&mut file, &mut bytes)),
    };
    read.with_context(|| format!("cannot read {}", path.display()))?;
    decode(&bytes).with_context(|| format!("{} is not UTF-8 text; save it as that", path.display()))
}

/// To go after a parser's error. It cannot be seen, and comes with text from a web page or a chat.
pub fn no_break_space_hint(text: &str) -> String {
    let line = text.lines().position(|line| line.contains('\u{a0}'));
    line.map(|index| {
        format!("; line {} has a no-break space, which is no space to YAML", index + 1)
    })
    .unwrap_or_default()
}

/// The text in `bytes`: UTF-8, or what a byte order mark says, as in the UTF-16 of PowerShell's `>`.
pub fn decode(bytes: &[u8]) -> Option<String> {
    let (text, _, is_malformed) = UTF_8.decode(bytes);
    (!is_malformed).then(|| text.into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_usual_encoding_gives_the_same_text_and_any_other_none() {
        let utf_16 = |order: fn(u16) -> [u8; 2]| {
            Vec::from_iter("\u{feff}a: é\r\n".encode_utf16().flat_map(order))
        };
        for bytes in ["\u{feff}a: é\r\n".into(), utf_16(u16::to_le_bytes), utf_16(u16::to_be_bytes)]
        {
            assert_eq!(decode(&bytes).as_deref(), Some("a: é\r\n"));
        }
        assert_eq!(decode(b"a: \xe9"), None);
    }
}
