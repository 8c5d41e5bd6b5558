//! Turns a kernel's text into a [`Program`]. Whatever is not understood in full is an error.

mod access;
mod collective;
mod compare;
mod convert;
mod float;
mod form;
mod hopper;
mod integer;
mod scope;

use std::collections::{HashMap, HashSet};
use std::mem;

use self::form::Form;
use self::scope::Scope;
use crate::Fault;
use crate::hopper::Hopper;
use crate::kernel::Source;
use crate::program::{Instruction, Operation, Origin, Program};
use crate::ptx::{Declaration, Item, Operand, Scanner, Space, Statement};
use crate::registers::ALL;

/// The reason why a statement cannot be decoded.
type Result<T> = std::result::Result<T, String>;

/// Directives that do not change what a kernel does.
const HINTS: [&str; 3] = [".pragma", ".loc", ".file"];

/// Where a kernel's branches can go.
#[derive(Default)]
struct Labels<'a> {
    /// By the number of the braces that they stand in, and their name.
    instructions: HashMap<(usize, &'a str), usize>,
    /// The braces around the current statement, of which the body's own are 0, and how many there were.
    braces: Vec<usize>,
    opened: usize,
    /// The labels in each `.branchtargets` list.
    tables: HashMap<&'a str, &'a str>,
}

impl Labels<'_> {
    fn pass(&mut self, item: Item) {
        match item {
            Item::Open => {
                self.opened += 1;
                self.braces.push(self.opened);
            }
            Item::Close => drop(self.braces.pop()),
            _ => {}
        }
    }

    fn target(&self, label: &str) -> Result<usize> {
        let mut around = self.braces.iter().rev().chain([&0]);
        let found = around.find_map(|&braces| self.instructions.get(&(braces, label.trim())));
        found.copied().ok_or(format!("no label is named `{label}`"))
    }

    fn table(&self, label: &str) -> Result<Vec<usize>> {
        let list = self.tables.get(label).ok_or(format!("no table is named `{label}`"))?;
        list.split(',').map(|label| self.target(label)).collect()
    }
}

pub(crate) fn decode(source: &Source) -> std::result::Result<Program, Fault> {
    let (items, mut labels, variables) = outline(source)?;
    labels.opened = 0;
    let mut scope = Scope::new(source, &variables);
    let (mut instructions, mut origins) = (Vec::new(), Vec::new());
    for (line, item) in items {
        let invalid = |reason| Fault::invalid_ptx(line, reason);
        labels.pass(item);
        match item {
            Item::Open => scope.open(),
            Item::Close => scope.close(),
            Item::Label(_) => {}
            Item::Text(text) if text.starts_with('.') => {
                scope.declare(Declaration::parse(text).map_err(invalid)?);
            }
            Item::Text(text) => {
                let explain = |reason| invalid(format!("`{text}`: {reason}"));
                let statement = Statement::parse(text).map_err(explain)?;
                origins.push(Origin { line, opcode: statement.opcode.into() });
                instructions.push(instruction(statement, &mut scope, &labels).map_err(explain)?);
            }
        }
    }
    instructions.push(Instruction { guard: None, operation: Operation::Exit, sums: Vec::new() });
    keep_only_sums(&mut instructions);
    let line = source.line + source.body.matches('\n').count() as u32;
    origins.push(Origin { line, opcode: "ret".into() });
    Ok(Program::new(instructions, origins, scope.layout))
}

/// Narrows each instruction's list of the registers that it names to those that hold products' sums.
fn keep_only_sums(instructions: &mut [Instruction]) {
    let mut sums = HashSet::new();
    for instruction in instructions.iter_mut() {
        if let Operation::Hopper(hopper) = &instruction.operation
            && let Hopper::Product(product) = &**hopper
        {
            sums.extend(product.sums.iter().map(|register| register.row));
            instruction.sums.clear();
        }
    }
    instructions.iter_mut().for_each(|it| it.sums.retain(|row| sums.contains(row)));
}

type Outline<'a> = (Vec<(u32, Item<'a>)>, Labels<'a>, Vec<Declaration>);

/// Sets apart what instructions may name before it appears: labels and variables.
fn outline(source: &Source) -> std::result::Result<Outline<'_>, Fault> {
    let (mut items, mut labels, mut variables) = Outline::default();
    let (mut count, mut last_label) = (0, "");
    let mut scanner = Scanner::new(&source.body, source.line);
    while let Some((line, item)) = scanner.item()? {
        let invalid = |reason| Fault::invalid_ptx(line, reason);
        labels.pass(item);
        match item {
            Item::Label(label) => {
                last_label = label;
                let braces = labels.braces.last().copied().unwrap_or(0);
                if labels.instructions.insert((braces, label), count).is_some() {
                    return Err(invalid(format!("two labels are named `{label}`")));
                }
            }
            Item::Text(text)
                if HINTS.iter().any(|hint| text.split([' ', '\t']).next() == Some(hint)) => {}
            Item::Text(text) if text.starts_with('.') && !text.starts_with(".reg") => {
                if let Some(list) = text.strip_prefix(".branchtargets") {
                    labels.tables.insert(last_label, list);
                    continue;
                }
                variables.extend(Declaration::parse(text).map_err(invalid)?);
                if variables.last().is_some_and(|last| last.space == Space::Parameter) {
                    return Err(invalid("calls are not simulated: inline the function".into()));
                }
            }
            _ => {
                count += matches!(item, Item::Text(text) if !text.starts_with('.')) as usize;
                items.push((line, item));
            }
        }
    }
    Ok((items, labels, variables))
}

fn instruction(statement: Statement, scope: &mut Scope, labels: &Labels) -> Result<Instruction> {
    let guard = match statement.guard {
        Some(Operand::Not(name)) => Some((scope.source(&Operand::Name(name))?, ALL)),
        Some(ref predicate) => Some((scope.source(predicate)?, 0)),
        None => None,
    };
    let mut form = Form::new(statement, scope);
    let operation = operation(&mut form, labels)?;
    form.finish()?;
    Ok(Instruction { guard, operation, sums: mem::take(&mut scope.named) })
}

/// An instruction that has no effect here.
fn nothing() -> Operation {
    Operation::Compute(Box::new(|_, _| {}))
}

fn operation(form: &mut Form, labels: &Labels) -> Result<Operation> {
    Ok(match form.name {
        "bra" => {
            form.take("uni");
            Operation::Branch(labels.target(form.label()?)?)
        }
        "brx" => {
            form.require(&["idx"])?;
            form.take("uni");
            Operation::Switch(form.source::<u32>()?, labels.table(form.label()?)?)
        }
        "ret" | "exit" => Operation::Exit,
        "trap" => Operation::Trap,
        "ld" | "st" => access::load_or_store(form)?,
        "fence" | "membar" => access::fence(form)?,
        "atom" | "red" => return Err(access::NO_ATOMICS.into()),
        // A GPU may sleep for anything from no time to twice what is asked.
        "nanosleep" => {
            form.require(&["u32"])?;
            form.source::<u32>()?;
            nothing()
        }
        "cp" => access::async_copy(form)?,
        "bar" | "barrier" => collective::barrier(form)?,
        "shfl" => collective::shuffle(form)?,
        "vote" => collective::vote(form)?,
        "ldmatrix" => collective::load_matrices(form)?,
        "stmatrix" => collective::store_matrices(form)?,
        "elect" => collective::elect(form)?,
        "mbarrier" => hopper::mbarrier(form)?,
        "mapa" => hopper::map_to_block(form)?,
        "prefetch" => hopper::prefetch(form)?,
        "wgmma" => hopper::wgmma(form)?,
        "setmaxnreg" => hopper::set_registers(form)?,
        "mma" => collective::mma(form)?,
        "mov" => Operation::Compute(convert::mov(form)?),
        "cvt" => Operation::Compute(convert::convert(form)?),
        "cvta" => Operation::Compute(convert::address(form)?),
        "setp" => Operation::Compute(compare::set_predicate(form)?),
        "selp" => Operation::Compute(compare::select(form)?),
        _ => match form.take_type().map_err(|_| form::UNKNOWN)? {
            of if of.is_integer() || of == crate::ptx::Type::Pred => {
                Operation::Compute(integer::arithmetic(form, of)?)
            }
            of if matches!(form.name, "fma" | "mad") => {
                Operation::MultiplyAdd(float::arithmetic(form, of)?)
            }
            of => Operation::Compute(float::arithmetic(form, of)?),
        },
    })
}
