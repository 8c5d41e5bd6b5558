//! Typed access to a TOML document, with errors that give the file, line and table.

use std::fmt::Display;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::suggest::{self, excerpt};
use crate::{Error, Result};

/// A parsed file.
pub(super) struct Document<'a> {
    origin: &'a str,
    text: &'a str,
    top: DeTable<'a>,
}

impl<'a> Document<'a> {
    pub fn parse(text: &'a str, origin: &'a str) -> Result<Self> {
        match DeTable::parse(text) {
            Ok(top) => Ok(Self { origin, text, top: top.into_inner() }),
            Err(error) => Err(syntax_error(text, origin, &error)),
        }
    }

    pub fn top(&self) -> Table<'_> {
        Table { document: self, entries: &self.top, offset: None, title: String::new() }
    }
}

fn syntax_error(text: &str, origin: &str, error: &toml::de::Error) -> Error {
    let Some(span) = error.span() else {
        return Error::input(format!("{origin}: not valid TOML: {}", error.message()));
    };
    let line = line_at(text, span.start);
    let source = text.lines().nth(line - 1).unwrap_or_default();
    let mut message = format!("{origin}:{line}: not valid TOML: {}", error.message());
    if !source.trim().is_empty() {
        message += &format!(", in `{}`", excerpt(source.trim()));
    }
    let code = source.split('#').next().unwrap_or_default();
    if let Some(odd) = code.chars().find(|c| !c.is_ascii() && !c.is_alphanumeric()) {
        message += &format!("; retype its {odd:?} (U+{:04X}) in plain ASCII", u32::from(odd));
    } else if ["True", "False", "("].iter().any(|python| code.contains(python)) {
        message += "; TOML writes true and false in lower case, and pairs as [3, 3]";
    }
    Error::input(message)
}

fn line_at(text: &str, offset: usize) -> usize {
    1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
}

/// The top of the file, `[train]`, or a layer.
pub(super) struct Table<'a> {
    document: &'a Document<'a>,
    entries: &'a DeTable<'a>,
    /// Where the table starts. The top of the file has no line of its own.
    offset: Option<usize>,
    title: String,
}

impl<'a> Table<'a> {
    /// The same table, which errors call `title`.
    pub fn called(&self, title: impl Into<String>) -> Self {
        Self { title: title.into(), ..*self }
    }

    pub fn get(&self, key: &'static str) -> Option<Value<'_>> {
        self.entries.get(key).map(|value| Value { table: self, key, value })
    }

    /// The value of a key that has no default. `example` shows what to add.
    pub fn require(&self, key: &'static str, example: &str) -> Result<Value<'_>> {
        self.get(key).ok_or_else(|| self.error(format!("{key} is missing; add {example}")))
    }

    /// Converts the value of `key`, if it is there.
    pub fn optional<'t, T>(
        &'t self,
        key: &'static str,
        convert: impl FnOnce(&Value<'t>) -> Result<T>,
    ) -> Result<Option<T>> {
        self.get(key).as_ref().map(convert).transpose()
    }

    /// Refuses the first key that is not `known`. `explain` may finish a sentence that starts with
    /// the key, where it knows better than the nearest spelling.
    pub fn allow_only(
        &self,
        known: &[&str],
        explain: impl Fn(&str) -> Option<String>,
    ) -> Result<()> {
        let unknown = self.entries.keys().filter(|key| !known.contains(&key.get_ref().as_ref()));
        let Some(key) = unknown.min_by_key(|key| key.span().start) else { return Ok(()) };
        let word = key.get_ref();
        let message = match explain(word) {
            Some(reason) => format!("{word} {reason}"),
            None => {
                format!("unknown key {:?}; {}", excerpt(word), suggest::advice(word, "keys", known))
            }
        };
        Err(self.error_at(Some(key.span().start), message))
    }

    /// An error on the line of the key that `message` starts with, or else on the table's first.
    pub fn error(&self, message: impl Display) -> Error {
        let message = message.to_string();
        let subject = message.split(' ').next().and_then(|word| self.entries.get(word));
        self.error_at(subject.map(|value| value.span().start).or(self.offset), message)
    }

    fn error_at(&self, offset: Option<usize>, message: impl Display) -> Error {
        let Document { origin, text, .. } = self.document;
        let mut error = Error::input(message.to_string());
        if !self.title.is_empty() {
            error = error.at(&self.title);
        }
        match offset {
            Some(offset) => error.at(format!("{origin}:{}", line_at(text, offset))),
            None => error.at(origin),
        }
    }
}

/// A key's value, or one item of it.
#[derive(Clone, Copy)]
pub(super) struct Value<'a> {
    table: &'a Table<'a>,
    key: &'static str,
    value: &'a Spanned<DeValue<'a>>,
}

impl<'a> Value<'a> {
    pub fn line(&self) -> usize {
        self.line_at(self.offset())
    }

    /// Where it starts in the file. Its line takes far longer to find.
    pub fn offset(&self) -> usize {
        self.value.span().start
    }

    /// The line of any value's [offset](Self::offset).
    pub fn line_at(&self, offset: usize) -> usize {
        line_at(self.table.document.text, offset)
    }

    pub fn error(&self, message: impl Display) -> Error {
        self.table.error_at(Some(self.value.span().start), message)
    }

    /// The error for a value that is not what its key takes.
    pub fn mismatch(&self, expected: &str) -> Error {
        self.error(format!("{} must be {expected}, not {}", self.key, self.as_written()))
    }

    fn as_written(&self) -> String {
        excerpt(self.table.document.text.get(self.value.span()).unwrap_or("this"))
    }

    pub fn is_text(&self) -> bool {
        self.value.get_ref().is_str()
    }

    pub fn text(&self) -> Result<&'a str> {
        self.value.get_ref().as_str().ok_or_else(|| self.mismatch("text in quotes"))
    }

    /// The value that this word names among `choices`.
    pub fn choice<T: Copy>(&self, plural: &str, choices: &[(&str, T)]) -> Result<T> {
        suggest::choose(self.key, self.text()?, plural, choices).map_err(|error| self.error(error))
    }

    pub fn flag(&self) -> Result<bool> {
        self.value.get_ref().as_bool().ok_or_else(|| self.mismatch("true or false"))
    }

    /// An integer that is 0 or more.
    pub fn whole<T: TryFrom<u64>>(&self) -> Result<T> {
        let whole = u64::try_from(self.integer()?).ok().and_then(|whole| T::try_from(whole).ok());
        whole.ok_or_else(|| {
            let written = self.as_written();
            let fault =
                if written.starts_with('-') { "may not be negative" } else { "is too large" };
            self.error(format!("{} {written} {fault}", self.key))
        })
    }

    fn integer(&self) -> Result<i128> {
        let digits =
            self.value.get_ref().as_integer().ok_or_else(|| self.mismatch("a whole number"))?;
        i128::from_str_radix(digits.as_str(), digits.radix())
            .map_err(|_| self.mismatch("a whole number that fits in 64 bits"))
    }

    /// A float, or an integer in its place.
    pub fn number(&self) -> Result<f64> {
        match self.value.get_ref() {
            DeValue::Integer(_) => Ok(self.integer()? as f64),
            DeValue::Float(digits) => {
                digits.as_str().parse().map_err(|_| self.mismatch("a number"))
            }
            _ => Err(self.mismatch("a number")),
        }
    }

    /// `[height, width]`, or one number for both.
    pub fn sizes(&self) -> Result<[usize; 2]> {
        if self.value.get_ref().is_integer() {
            return Ok([self.whole()?; 2]);
        }
        let [height, width] = self.pair("a whole number or [height, width]")?;
        Ok([height.whole()?, width.whole()?])
    }

    pub fn pair(&self, expected: &str) -> Result<[Self; 2]> {
        let items: Vec<Self> = self.items(expected)?.collect();
        items.try_into().map_err(|_| self.mismatch(expected))
    }

    pub fn items(&self, expected: &str) -> Result<impl Iterator<Item = Self> + use<'a>> {
        let list = *self;
        let items = list.value.get_ref().as_array().ok_or_else(|| list.mismatch(expected))?;
        Ok(items.iter().map(move |value| Self { value, ..list }))
    }

    pub fn table(&self) -> Result<Table<'a>> {
        let entries = self.value.get_ref().as_table();
        Ok(Table {
            document: self.table.document,
            entries: entries.ok_or_else(|| self.mismatch("a table of keys and values"))?,
            offset: Some(self.value.span().start),
            title: String::new(),
        })
    }
}
