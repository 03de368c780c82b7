#[macro_use]
mod error;
mod compile;
mod dtype;
mod limits;
mod mesh;
mod plan;
mod syntax;
mod tensor;
mod text;
mod view;
pub use dtype::DType;
pub use error::Error;
