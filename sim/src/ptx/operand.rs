//! An instruction's text, taken apart.

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Operand<'a> {
    /// A register, variable or label.
    Name(&'a str),
    /// `!p`
    Not(&'a str),
    /// An integer, or the bits of a float written as `0f…` or `0d…`.
    Bits(u64),
    /// `[base+offset]`, or `variable+offset`.
    Address(Box<Operand<'a>>, i64),
    /// `{a, b}`, or `a|b`, or `[map, {x, y}]` as the map and then the coordinates.
    List(Vec<Operand<'a>>),
}

impl<'a> Operand<'a> {
    fn parse(text: &'a str) -> Result<Self, String> {
        let text = text.trim();
        let inside = |open, close| text.strip_prefix(open).and_then(|t| t.strip_suffix(close));
        if let Some(list) = inside('{', '}') {
            list.split(',').map(Self::parse).collect::<Result<_, _>>().map(Self::List)
        } else if let Some(place) = inside('[', ']').filter(|inner| inner.contains(',')) {
            let parts = place.split([',', '{', '}']).filter(|part| !part.trim().is_empty());
            parts.map(Self::parse).collect::<Result<_, _>>().map(Self::List)
        } else if let Some(address) = inside('[', ']') {
            Ok(match Self::parse(address)? {
                sum @ Self::Address(..) => sum,
                base => Self::Address(Box::new(base), 0),
            })
        } else if text.contains('|') {
            text.split('|').map(Self::parse).collect::<Result<_, _>>().map(Self::List)
        } else if let Some((base, offset)) = text.split_once('+') {
            Ok(Self::Address(Box::new(Self::parse(base)?), integer(offset)? as i64))
        } else if let Some(name) = text.strip_prefix('!') {
            Ok(Self::Not(name))
        } else if text.starts_with(|c: char| c.is_ascii_digit() || c == '-') {
            integer(text).map(Self::Bits)
        } else {
            Ok(Self::Name(text))
        }
    }
}

/// The bits of a literal. Floats in decimal, which nvcc never writes, are refused.
pub(crate) fn integer(text: &str) -> Result<u64, String> {
    let text = text.trim();
    let digits = text.strip_prefix('-').unwrap_or(text).trim_end_matches('U');
    let value = match digits.as_bytes() {
        [b'0', b'x' | b'X' | b'f' | b'F' | b'd' | b'D', ..] => {
            u64::from_str_radix(&digits[2..], 16)
        }
        [b'0', b'b' | b'B', ..] => u64::from_str_radix(&digits[2..], 2),
        [b'0', ..] => u64::from_str_radix(digits, 8),
        _ => digits.parse(),
    };
    let value =
        value.map_err(|_| format!("`{text}` is not an integer or a float in hexadecimal"))?;
    Ok(if text.starts_with('-') { value.wrapping_neg() } else { value })
}

/// `@guard opcode.modifiers operands`
pub(crate) struct Statement<'a> {
    pub guard: Option<Operand<'a>>,
    /// With its modifiers.
    pub opcode: &'a str,
    pub operands: Vec<Operand<'a>>,
}

impl<'a> Statement<'a> {
    pub fn parse(text: &'a str) -> Result<Self, String> {
        let word = |text: &'a str| {
            let end = text.find(|c: char| c.is_whitespace() || c == '{').unwrap_or(text.len());
            (&text[..end], text[end..].trim_start())
        };
        let (guard, text) = match text.strip_prefix('@').map(word) {
            Some((guard, rest)) => (Some(Operand::parse(guard)?), rest),
            None => (None, text),
        };
        let (opcode, rest) = word(text);
        let mut depth = 0;
        let operands = rest.split_terminator(|c| {
            depth += i32::from(matches!(c, '{' | '[')) - i32::from(matches!(c, '}' | ']'));
            c == ',' && depth == 0
        });
        Ok(Self {
            guard,
            opcode,
            operands: operands.map(Operand::parse).collect::<Result<_, _>>()?,
        })
    }
}
