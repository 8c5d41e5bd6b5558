//! An instruction being decoded. Its modifiers and operands are taken one by one, and any that is
//! left over is an error, so nothing is ever ignored by accident.

use std::collections::VecDeque;

use super::Result;
use super::scope::Scope;
use crate::program::{Address, Compute, window};
use crate::ptx::{Operand, Space, Statement, Type};
use crate::registers::{Register, Value, each};
use crate::rounding::{Modes, Rounding};

pub(super) const UNKNOWN: &str = "the simulator does not know this instruction";

pub(super) struct Form<'a, 's> {
    pub name: &'a str,
    pub scope: &'s mut Scope,
    modifiers: Vec<&'a str>,
    operands: VecDeque<Operand<'a>>,
}

impl<'a, 's> Form<'a, 's> {
    pub fn new(statement: Statement<'a>, scope: &'s mut Scope) -> Self {
        let mut words = statement.opcode.split('.');
        let name = words.next().unwrap_or_default();
        Self { name, scope, modifiers: words.collect(), operands: statement.operands.into() }
    }

    pub fn finish(self) -> Result<()> {
        match (self.modifiers.first(), self.operands.is_empty()) {
            (Some(modifier), _) => Err(format!("the simulator does not know `.{modifier}` here")),
            (None, false) => Err("too many operands".into()),
            (None, true) => Ok(()),
        }
    }

    /// Takes the first modifier that `meaning` knows.
    pub fn take_with<T>(&mut self, meaning: impl Fn(&'a str) -> Option<T>) -> Option<T> {
        let at = self.modifiers.iter().position(|&modifier| meaning(modifier).is_some())?;
        meaning(self.modifiers.remove(at))
    }

    /// Takes the first modifier that a table lists.
    pub fn choose<T: Copy>(&mut self, table: &[(&str, T)]) -> Option<T> {
        self.take_with(|word| table.iter().find(|(name, _)| *name == word).map(|entry| entry.1))
    }

    pub fn take(&mut self, modifier: &str) -> bool {
        self.choose(&[(modifier, ())]).is_some()
    }

    pub fn require(&mut self, modifiers: &[&str]) -> Result<()> {
        let missing = modifiers.iter().find(|modifier| !self.take(modifier));
        missing.map_or(Ok(()), |modifier| Err(format!("{UNKNOWN} without `.{modifier}`")))
    }

    pub fn take_type(&mut self) -> Result<Type> {
        self.take_with(Type::parse).ok_or_else(|| "its type is missing or unknown".into())
    }

    pub fn take_rounding(&mut self) -> Rounding {
        use Rounding::*;
        self.choose(&[("rn", Nearest), ("rz", Zero), ("rm", Down), ("rp", Up)]).unwrap_or(Nearest)
    }

    pub fn take_modes(&mut self) -> Modes {
        Modes::new(self.take("ftz"), self.take("sat"))
    }

    /// The operands that are left.
    pub fn operands(&self) -> &VecDeque<Operand<'a>> {
        &self.operands
    }

    fn operand(&mut self) -> Result<Operand<'a>> {
        self.operands.pop_front().ok_or_else(|| "too few operands".into())
    }

    pub fn label(&mut self) -> Result<&'a str> {
        let Operand::Name(label) = self.operand()? else { return Err("expected a label".into()) };
        Ok(label)
    }

    pub fn literal(&mut self) -> Result<u64> {
        let Operand::Bits(bits) = self.operand()? else { return Err("expected a literal".into()) };
        Ok(bits)
    }

    /// Takes the last operand, out of turn.
    pub fn last_literal(&mut self) -> Result<u64> {
        self.operands.rotate_right(self.operands.len().min(1));
        self.literal()
    }

    /// The next operand, which must be wide enough for a `T`.
    pub fn source<T: Value>(&mut self) -> Result<Register> {
        let operand = self.operand()?;
        holding::<T>(self.scope.source(&operand)?)
    }

    pub fn destination<T: Value>(&mut self) -> Result<Register> {
        let operand = self.operand()?;
        holding::<T>(self.scope.destination(&operand)?)
    }

    /// The next operand, as a list of one or more.
    pub fn sources(&mut self) -> Result<Vec<Register>> {
        self.list()?.iter().map(|operand| self.scope.source(operand)).collect()
    }

    pub fn destinations(&mut self) -> Result<Vec<Register>> {
        self.list()?.iter().map(|operand| self.scope.destination(operand)).collect()
    }

    fn list(&mut self) -> Result<Vec<Operand<'a>>> {
        Ok(match self.operand()? {
            Operand::List(list) => list,
            single => vec![single],
        })
    }

    /// The next operand, as a tensor map's address and coordinates.
    pub fn place_in_tensor(&mut self) -> Result<(Register, Vec<Register>)> {
        let mut corner = self.sources()?;
        Ok((holding::<u64>(corner.remove(0))?, corner))
    }

    /// The next operand, as an address in a state space or, with none, a generic one.
    pub fn address(&mut self, space: Option<Space>) -> Result<Address> {
        let Operand::Address(base, offset) = self.operand()? else {
            return Err("expected an address".into());
        };
        let base = match (self.scope.variable(&base), space) {
            (Some((home, address)), None) => self.scope.literal(window(home) + address),
            _ => self.scope.source(&base)?,
        };
        Ok(Address { base, offset })
    }
}

/// Defines a method that takes a destination and sources, and applies a function in each lane.
macro_rules! lanewise {
    ($($name:ident($($source:ident: $type:ident),*);)*) => {
        impl Form<'_, '_> {$(
            pub fn $name<$($type: Value,)* R: Value>(
                &mut self,
                function: impl Fn($($type),*) -> R + Send + Sync + 'static,
            ) -> Result<Compute> {
                let result = self.destination::<R>()?;
                $(let $source = self.source::<$type>()?;)*
                Ok(Box::new(move |registers, mask| {
                    $(let $source = registers.get::<$type>($source);)*
                    registers.set(result, mask, each(|lane| function($($source[lane]),*)));
                }))
            }
        )*}
    };
}

lanewise! {
    unary(a: A);
    binary(a: A, b: B);
    ternary(a: A, b: B, c: C);
    quaternary(a: A, b: B, c: C, d: D);
}

fn holding<T: Value>(register: Register) -> Result<Register> {
    if T::WIDE && !register.wide { Err("expected a 64-bit register".into()) } else { Ok(register) }
}
