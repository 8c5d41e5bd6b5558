//! Words and numbers in a page.

use std::fmt::{self, Display, Formatter, Write};

/// Text that stays text, in an element or in a quoted attribute.
#[derive(Clone, Copy)]
pub(super) struct Text<'a>(pub &'a str);

impl Display for Text<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| match c {
            '&' | '<' | '>' | '"' | '\'' => write!(f, "&#{};", u32::from(c)),
            // These would reverse the words around them.
            '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => c.escape_unicode().fmt(f),
            _ if c.is_control() => c.escape_default().fmt(f),
            _ => f.write_char(c),
        })
    }
}

/// With commas between its thousands.
pub(super) struct Grouped(pub u64);

impl Display for Grouped {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self.0 {
            ..1000 => write!(f, "{}", self.0),
            number => write!(f, "{},{:03}", Self(number / 1000), number % 1000),
        }
    }
}
