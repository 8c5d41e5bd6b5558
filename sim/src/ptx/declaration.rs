//! Types, state spaces, and the declarations of registers, variables and parameters.

use super::integer;

/// A type of PTX. Untyped bits, `.b32` and the like, behave as unsigned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Type {
    Pred,
    U8,
    U16,
    U32,
    U64,
    S8,
    S16,
    S32,
    S64,
    F16,
    F16x2,
    Bf16,
    Bf16x2,
    Tf32,
    F32,
    F64,
}

impl Type {
    pub fn parse(name: &str) -> Option<Self> {
        Some(match name {
            "pred" => Self::Pred,
            "b8" | "u8" => Self::U8,
            "b16" | "u16" => Self::U16,
            "b32" | "u32" => Self::U32,
            "b64" | "u64" => Self::U64,
            "s8" => Self::S8,
            "s16" => Self::S16,
            "s32" => Self::S32,
            "s64" => Self::S64,
            "f16" => Self::F16,
            "f16x2" => Self::F16x2,
            "bf16" => Self::Bf16,
            "bf16x2" => Self::Bf16x2,
            "tf32" => Self::Tf32,
            "f32" => Self::F32,
            "f64" => Self::F64,
            _ => return None,
        })
    }

    pub fn bytes(self) -> usize {
        match self {
            Self::U8 | Self::S8 => 1,
            Self::U16 | Self::S16 | Self::F16 | Self::Bf16 => 2,
            Self::U64 | Self::S64 | Self::F64 => 8,
            _ => 4,
        }
    }

    pub fn is_signed(self) -> bool {
        matches!(self, Self::S8 | Self::S16 | Self::S32 | Self::S64)
    }

    pub fn is_integer(self) -> bool {
        self.is_signed() || matches!(self, Self::U8 | Self::U16 | Self::U32 | Self::U64)
    }
}

/// A state space of PTX.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Space {
    Register,
    Global,
    Shared,
    Local,
    Parameter,
    Constant,
}

impl Space {
    pub fn parse(name: &str) -> Option<Self> {
        Some(match name {
            "reg" => Self::Register,
            "global" => Self::Global,
            "shared" | "shared::cta" => Self::Shared,
            "local" => Self::Local,
            "param" => Self::Parameter,
            "const" => Self::Constant,
            _ => return None,
        })
    }
}

/// One declared name, such as `.shared .align 16 .b8 tile[4096]` or `.reg .b32 %r<9>`.
#[derive(Clone, Debug)]
pub(crate) struct Declaration {
    pub space: Space,
    pub element: Type,
    pub name: String,
    pub alignment: usize,
    /// Elements, or registers of a numbered family. An array of unknown size has none.
    pub count: usize,
    /// Whether `name` is the stem of `count` numbered registers.
    pub numbered: bool,
    /// The bytes of its initialiser.
    pub initial: Vec<u8>,
}

impl Declaration {
    /// Parses a declaration, which may list several names.
    pub fn parse(text: &str) -> Result<Vec<Self>, String> {
        let (mut rest, values) = text.split_once('=').unwrap_or((text, ""));
        let (mut space, mut element, mut alignment, mut pointer) = (None, None, 1, false);
        while let Some(tail) = rest.trim_start().strip_prefix('.') {
            let (word, tail) = tail.split_at(tail.find([' ', '\t', '\n', '.']).unwrap_or(0));
            rest = tail;
            // What follows `.ptr` describes the memory pointed to, not the parameter.
            if word == "align" {
                let (number, tail) = rest.trim_start().split_once([' ', '\t']).unwrap_or_default();
                alignment = if pointer { alignment } else { integer(number)?.max(1) as usize };
                rest = tail;
            } else if let Some(named) = Space::parse(word) {
                space = space.or(Some(named));
            } else if let Some(named) = Type::parse(word) {
                element = Some(named);
            } else if word == "ptr" {
                pointer = true;
            } else if !matches!(word, "visible" | "extern" | "weak") {
                return Err(format!("unknown directive in `{text}`"));
            }
        }
        let (Some(space), Some(element)) = (space, element) else {
            return Err(format!("`{text}` lacks a state space or a type"));
        };
        let mut initial = Vec::new();
        for value in values.split([',', '{', '}']).filter(|value| !value.trim().is_empty()) {
            initial.extend(&integer(value)?.to_le_bytes()[..element.bytes()]);
        }
        let declare = |declarator: &str| {
            let (name, size) = declarator.split_once(['[', '<']).unwrap_or((declarator, "1"));
            let size = size.trim().trim_end_matches([']', '>']);
            Ok(Self {
                space,
                element,
                name: name.trim().to_owned(),
                alignment: alignment.max(element.bytes()),
                count: if size.is_empty() { 0 } else { integer(size)? as u32 as usize },
                numbered: declarator.contains('<'),
                initial: initial.clone(),
            })
        };
        rest.split(',').map(declare).collect()
    }

    pub fn bytes(&self) -> usize {
        self.count * self.element.bytes()
    }
}
