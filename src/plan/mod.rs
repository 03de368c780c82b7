//! Plans as plain data: reversible circuits, their lowering to views, and their file format.

mod circuit;
pub mod file;
mod lower;
mod shapes;
mod stored;
mod symbolic;

pub use circuit::{Circuit, Gate, Object, Op, RuleText, Wire, Wires};
pub use lower::{Casting, OwnDtypes, Role, Trimmed, usual_dtype};
pub use shapes::Shapes;
pub use symbolic::Symbol;
