//! The value of `--peers`.

use std::{fs::File, io::Read};

use crate::failure::{Failure, Result, require};

const MAX_BYTES: u64 = 16 << 20;

/// The addresses in a list, or in the file that `@FILE` names.
pub(super) fn parse(value: &str) -> Result<Vec<String>> {
    let text = value.strip_prefix('@').map_or_else(|| Ok(value.to_owned()), read)?;
    let addresses = split(&text);
    require!(
        !addresses.is_empty(),
        "--peers {value} has no addresses: give one host:port per rank"
    );
    Ok(addresses)
}

fn read(path: &str) -> Result<String> {
    let mut bytes = Vec::new();
    (File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes)))
        .map_err(|error| Failure::input(format!("cannot read the peers file {path}: {error}")))?;
    require!(bytes.len() as u64 <= MAX_BYTES, "the peers file {path} is larger than 16 MiB");
    Ok(decode(&bytes))
}

/// UTF-8, or UTF-16 with a byte order mark, as PowerShell writes. Only comments can hold more than
/// ASCII, so other encodings of those do no harm.
fn decode(bytes: &[u8]) -> String {
    let unit = match bytes {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        _ => return String::from_utf8_lossy(bytes).into_owned(),
    };
    String::from_utf16_lossy(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
}

fn split(text: &str) -> Vec<String> {
    let blank = |c: char| c.is_whitespace() || ['\u{feff}', '\u{200b}', '\u{1a}'].contains(&c);
    let lines = text.split(['\n', '\r']).map(|line| line.split_once('#').map_or(line, |cut| cut.0));
    let entries = lines.flat_map(|line| line.split(',')).map(|entry| entry.trim_matches(blank));
    entries.filter(|entry| !entry.is_empty()).map(str::to_owned).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_reads_as_the_clean_one_however_it_was_saved() {
        let messy = "\u{feff}# caf\u{e9}, rack 2\r\n\r\n  a:1\t# first\r\n[::1]:2 \r\n\r\n";
        let utf16 = |bytes: fn(u16) -> [u8; 2]| messy.encode_utf16().flat_map(bytes).collect();
        let files: [Vec<u8>; 5] = [
            messy.into(),
            utf16(u16::to_le_bytes),
            utf16(u16::to_be_bytes),
            b"# caf\xe9\ra:1\r[::1]:2".into(),
            b"a:1, [::1]:2,".into(),
        ];
        for bytes in files {
            assert_eq!(split(&decode(&bytes)), ["a:1", "[::1]:2"]);
        }
    }
}
