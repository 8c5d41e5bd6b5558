//! The syntax of PTX: statements, operands and declarations, with no meaning attached.

mod declaration;
mod operand;
mod scanner;

pub(crate) use declaration::{Declaration, Space, Type};
pub(crate) use operand::{Operand, Statement, integer};
pub(crate) use scanner::{Item, Scanner};
