//! Gives names and literals their registers and addresses.

use std::collections::HashMap;

use super::Result;
use crate::kernel::Source;
use crate::program::{Layout, Preset, SHARED_BASE, window};
use crate::ptx::{Declaration, Operand, Space, Type};
use crate::registers::{LANES, Register};

/// The registers of one pair of braces. Each gets its rows when it is first used.
#[derive(Default)]
struct Frame {
    declared: Vec<Declaration>,
    used: HashMap<String, Register>,
}

impl Frame {
    fn type_of(&self, name: &str) -> Option<Type> {
        let declares = |declared: &&Declaration| match name.strip_prefix(&declared.name) {
            Some(number) if declared.numbered => {
                number.parse().is_ok_and(|n: usize| n < declared.count)
            }
            rest => rest == Some(""),
        };
        self.declared.iter().find(declares).map(|declared| declared.element)
    }
}

pub(super) struct Scope {
    pub layout: Layout,
    /// The rows of the declared registers that have been named since this was last emptied.
    pub named: Vec<u32>,
    frames: Vec<Frame>,
    presets: HashMap<Preset, Register>,
    /// Each variable's state space, and its address there.
    variables: HashMap<String, (Space, u64)>,
}

impl Scope {
    /// Lays out the kernel's own variables, and those of the module that it names.
    pub fn new(source: &Source, own: &[Declaration]) -> Self {
        let (mut layout, mut variables) = (Layout::default(), HashMap::new());
        for (name, offset) in &source.parameters {
            variables.insert(name.clone(), (Space::Parameter, *offset as u64));
        }
        let named = source.variables.iter().filter(|v| mentions(&source.body, &v.name));
        let (dynamic, fixed): (Vec<_>, Vec<_>) =
            named.chain(own).partition(|v| v.space == Space::Shared && v.count == 0);
        for variable in fixed {
            let place = |end: &mut usize| {
                let start = end.next_multiple_of(variable.alignment);
                *end = start + variable.bytes();
                start
            };
            let address = match variable.space {
                Space::Shared => (SHARED_BASE + place(&mut layout.static_shared)) as u64,
                Space::Local => place(&mut layout.local_bytes) as u64,
                space => {
                    let start = place(&mut layout.constants.len());
                    layout.constants.resize(start, 0);
                    layout.constants.extend(&variable.initial);
                    layout.constants.resize(start + variable.bytes(), 0);
                    start as u64 + if space == Space::Global { window(Space::Constant) } else { 0 }
                }
            };
            variables.insert(variable.name.clone(), (variable.space, address));
        }
        let alignment = dynamic.iter().map(|variable| variable.alignment).max().unwrap_or(1);
        layout.dynamic_shared_offset = layout.static_shared.next_multiple_of(alignment);
        let address = (SHARED_BASE + layout.dynamic_shared_offset) as u64;
        variables.extend(dynamic.iter().map(|v| (v.name.clone(), (Space::Shared, address))));
        let frames = vec![Frame::default()];
        Self { layout, named: Vec::new(), frames, presets: HashMap::new(), variables }
    }

    pub fn open(&mut self) {
        self.frames.push(Frame::default());
    }

    pub fn close(&mut self) {
        self.frames.pop();
    }

    pub fn declare(&mut self, registers: Vec<Declaration>) {
        if let Some(frame) = self.frames.last_mut() {
            frame.declared.extend(registers);
        }
    }

    /// The register that holds an operand's value.
    pub fn source(&mut self, operand: &Operand) -> Result<Register> {
        match *operand {
            Operand::Bits(bits) => Ok(self.literal(bits)),
            Operand::Name(name) => {
                if let Some(register) = self.register(name) {
                    return Ok(register);
                }
                let address = self.variable(operand).map(|(_, address)| Preset::Literal(address));
                let preset = address.or_else(|| special(name));
                Ok(self.preset(preset.ok_or_else(|| format!("`{name}` is not declared"))?))
            }
            Operand::Address(ref base, offset) => {
                let (_, address) = self.variable(base).ok_or("expected a value")?;
                Ok(self.literal(address.wrapping_add_signed(offset)))
            }
            _ => Err("expected a register or a literal".into()),
        }
    }

    /// The register that an operand names, for writing.
    pub fn destination(&mut self, operand: &Operand) -> Result<Register> {
        match operand {
            Operand::Name("_") => Ok(self.temporary()),
            Operand::Name(name) => {
                self.register(name).ok_or_else(|| format!("`{name}` is not a register"))
            }
            _ => Err("expected a register".into()),
        }
    }

    /// The state space of the variable that an operand names, and its address there.
    pub fn variable(&self, operand: &Operand) -> Option<(Space, u64)> {
        let Operand::Name(name) = operand else { return None };
        self.variables.get(*name).copied()
    }

    pub fn is_predicate(&self, operand: &Operand) -> bool {
        let Operand::Name(name) = operand else { return false };
        self.frames.iter().rev().find_map(|frame| frame.type_of(name)) == Some(Type::Pred)
    }

    pub fn literal(&mut self, bits: u64) -> Register {
        self.preset(Preset::Literal(bits))
    }

    /// A register that nothing else uses.
    pub fn temporary(&mut self) -> Register {
        allocate(&mut self.layout, true)
    }

    fn preset(&mut self, preset: Preset) -> Register {
        *self.presets.entry(preset).or_insert_with(|| {
            let register = allocate(&mut self.layout, matches!(preset, Preset::Literal(_)));
            self.layout.presets.push((register, preset));
            register
        })
    }

    fn register(&mut self, name: &str) -> Option<Register> {
        let found = self.frames.iter_mut().rev().find_map(|frame| {
            frame.used.get(name).copied().or_else(|| {
                let register = allocate(&mut self.layout, frame.type_of(name)?.bytes() == 8);
                frame.used.insert(name.to_owned(), register);
                Some(register)
            })
        });
        found.inspect(|register| self.named.push(register.row))
    }
}

fn allocate(layout: &mut Layout, wide: bool) -> Register {
    let row = layout.rows;
    layout.rows += 1 + u32::from(wide);
    Register { row, wide }
}

/// Whether `name` appears in `text` as a whole word.
fn mentions(text: &str, name: &str) -> bool {
    let in_name = |c: char| c.is_ascii_alphanumeric() || matches!(c, '_' | '$' | '%' | '.');
    text.match_indices(name).any(|(at, _)| {
        !text[..at].ends_with(in_name) && !text[at + name.len()..].starts_with(in_name)
    })
}

fn special(name: &str) -> Option<Preset> {
    let (name, axis) = name.split_once('.').unwrap_or((name, ""));
    let axis = ["x", "y", "z"].iter().position(|&known| known == axis);
    Some(match name {
        "%tid" => Preset::Thread(axis?),
        "%ctaid" => Preset::Block(axis?),
        "%ntid" => Preset::BlockSize(axis?),
        "%nctaid" => Preset::GridSize(axis?),
        // Each block is a cluster of its own.
        "%cluster_ctaid" => axis.map(|_| Preset::Literal(0))?,
        "%cluster_ctarank" => Preset::Literal(0),
        "%laneid" => Preset::Lane,
        "WARP_SZ" => Preset::Literal(LANES as u64),
        _ => return None,
    })
}
