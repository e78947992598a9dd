//! Splits PTX into words and marks.

#[derive(Clone, Copy)]
pub(super) struct Token<'a> {
    pub(super) text: &'a str,
    pub(super) line: usize,
}

pub(super) fn tokens(text: &str) -> Vec<Token<'_>> {
    let (mut tokens, mut line, mut rest) = (Vec::new(), 1, text);
    while let Some(first) = rest.chars().next() {
        let until =
            |end: &str, from: usize| rest[from..].find(end).map_or(rest.len(), |at| at + from);
        let word = &rest[..word_length(rest.as_bytes())];
        // These two directives end with their line, and say only where the source is.
        let (length, counts) = if rest.starts_with("//") || word == ".loc" || word == ".file" {
            (until("\n", 0), false)
        } else if rest.starts_with("/*") {
            (rest.len().min(until("*/", 2) + 2), false)
        } else if first == '"' {
            (rest.len().min(until("\"", 1) + 1), true)
        } else {
            (word.len().max(first.len_utf8()), !first.is_whitespace())
        };
        let (text, after) = rest.split_at(length);
        if counts {
            tokens.push(Token { text, line });
        } else {
            line += text.bytes().filter(|&byte| byte == b'\n').count();
        }
        rest = after;
    }
    tokens
}

/// An opcode keeps its dots and double colons. Directives that are written together come apart.
fn word_length(text: &[u8]) -> usize {
    let mut length = 0;
    loop {
        length += match text[length..] {
            [b'.', ..] if length > 0 && text[0] == b'.' => return length,
            [b':', b':', ..] => 2,
            [b'a'..=b'z' | b'A'..=b'Z' | b'0'..=b'9' | b'_' | b'$' | b'%' | b'.', ..] => 1,
            _ => return length,
        };
    }
}
