//! Plans as plain data: reversible circuits, their lowering to views, and their file format.

mod circuit;
pub mod file;
mod lower;
mod stored;
mod symbolic;

pub use circuit::{Circuit, Gate, Object, Op, RuleText, Wire};
pub use lower::{Casting, OwnDtypes, Role, Trimmed, usual_dtype};
pub use symbolic::Symbol;
