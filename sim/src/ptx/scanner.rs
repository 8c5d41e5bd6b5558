//! Cuts PTX into labels, braces and statements.

use crate::Fault;

/// Directives that end with their line, and have no semicolon.
const LINE_DIRECTIVES: [&str; 5] = [".version", ".target", ".address_size", ".file", ".loc"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Item<'a> {
    Open,
    Close,
    Label(&'a str),
    /// An instruction or directive without its semicolon, or a function's header.
    Text(&'a str),
}

pub(crate) struct Scanner<'a> {
    rest: &'a str,
    line: u32,
}

impl<'a> Scanner<'a> {
    pub fn new(text: &'a str, line: u32) -> Self {
        Self { rest: text, line }
    }

    /// The next item, and the line on which it starts.
    pub fn item(&mut self) -> Result<Option<(u32, Item<'a>)>, Fault> {
        self.skip_blanks();
        let (line, rest) = (self.line, self.rest);
        let word = rest.bytes().take_while(|&c| is_name(c) || c == b'.').count();
        let (item, len) = match rest.as_bytes().get(word) {
            None if word == 0 => return Ok(None),
            Some(b'{') if word == 0 => (Item::Open, 1),
            Some(b'}') if word == 0 => (Item::Close, 1),
            Some(b':') if !rest[word..].starts_with("::") => (Item::Label(&rest[..word]), word + 1),
            _ if LINE_DIRECTIVES.contains(&&rest[..word]) => {
                let end = rest.find('\n').unwrap_or(rest.len());
                (Item::Text(rest[..end].trim_end()), end)
            }
            _ => {
                // After a directive, a brace opens a body unless it opens an initialiser.
                let stops: &[char] = if rest.starts_with('.') { &[';', '{', '='] } else { &[';'] };
                let end = match rest.find(stops) {
                    Some(end) if rest[end..].starts_with('=') => rest.find(';'),
                    end => end,
                };
                let end = end.ok_or_else(|| Fault::invalid_ptx(line, "a `;` is missing"))?;
                (Item::Text(rest[..end].trim_end()), end + rest[end..].starts_with(';') as usize)
            }
        };
        self.advance(len);
        Ok(Some((line, item)))
    }

    /// If a braced body comes next, passes over it and gives its first line and its text.
    pub fn body(&mut self) -> Result<Option<(u32, &'a str)>, Fault> {
        self.skip_blanks();
        let (line, rest) = (self.line, self.rest);
        if !rest.starts_with('{') {
            return Ok(None);
        }
        let mut depth = 0;
        for (at, byte) in rest.bytes().enumerate().filter(|(_, c)| matches!(c, b'{' | b'}')) {
            let line_start = rest[..at].rfind('\n').unwrap_or(0);
            if rest[line_start..at].contains("//") {
                continue;
            }
            depth += if byte == b'{' { 1 } else { -1 };
            if depth == 0 {
                self.advance(at + 1);
                return Ok(Some((line, &rest[1..at])));
            }
        }
        Err(Fault::invalid_ptx(line, "this `{` is never closed"))
    }

    fn skip_blanks(&mut self) {
        loop {
            self.advance(self.rest.len() - self.rest.trim_ascii_start().len());
            let end = match self.rest.as_bytes() {
                [b'/', b'/', ..] => self.rest.find('\n'),
                [b'/', b'*', ..] => self.rest.find("*/").map(|end| end + 2),
                _ => return,
            };
            self.advance(end.unwrap_or(self.rest.len()));
        }
    }

    fn advance(&mut self, len: usize) {
        let (passed, rest) = self.rest.split_at(len);
        self.line += passed.bytes().filter(|&c| c == b'\n').count() as u32;
        self.rest = rest;
    }
}

fn is_name(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$' | b'%')
}
