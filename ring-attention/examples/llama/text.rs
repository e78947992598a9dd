//! From a file to tokens, and from tokens to text.

use std::{fs, path::Path};

use anyhow::{Context, Error, Result, ensure};

use crate::source::Source;

/// UTF-8, or UTF-16 with a byte order mark. Lines end in `\n`, as when Python reads a text.
pub(crate) fn read(path: &Path) -> Result<String> {
    let name = path.display();
    let bytes = fs::read(path).with_context(|| format!("cannot read {name}"))?;
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!malformed && !text.contains('\0'), "{name} is not UTF-8 text: save it as UTF-8");
    ensure!(!text.is_empty(), "{name} is empty");
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

pub(crate) struct Tokenizer(tokenizers::Tokenizer);

impl Tokenizer {
    pub(crate) fn read(source: &Source) -> Result<Self> {
        let path = source.get("tokenizer.json")?;
        let parsed = read(&path)?.parse::<tokenizers::Tokenizer>().map_err(Error::from_boxed);
        let mut tokenizer =
            parsed.with_context(|| format!("{} is not a tokenizer", path.display()))?;
        // A file may have been saved with these on.
        tokenizer.with_padding(None).with_truncation(None).map_err(Error::from_boxed)?;
        Ok(Self(tokenizer))
    }

    /// The text's first tokens, at `most` so many. The `special` ones are those that the tokenizer puts
    /// around a text, such as the one that Llama 3 expects at its beginning.
    pub(crate) fn encode(&self, text: &str, most: usize, special: bool) -> Result<Vec<u32>> {
        // The start of a huge text will do, but the tokens near a cut may not be those of the whole.
        let enough = most.saturating_add(1024);
        let mut bytes = enough.saturating_mul(8);
        loop {
            let start = &text[..text.floor_char_boundary(bytes)];
            let encoding = self.0.encode_fast(start, special).map_err(Error::from_boxed)?;
            if encoding.len() >= enough || start.len() == text.len() {
                return Ok(encoding.get_ids().iter().copied().take(most).collect());
            }
            bytes *= 2;
        }
    }

    pub(crate) fn decode(&self, ids: &[u32]) -> Result<String> {
        self.0.decode(ids, false).map_err(Error::from_boxed)
    }
}
