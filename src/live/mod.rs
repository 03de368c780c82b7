//! Plans on a trainer's own tensors: loading, saving, converting in memory, and resharding between processes.

mod claim;
mod finish;
mod form;
mod history;
mod load;
mod matching;
mod part;
mod repeat;
mod reshard;
mod save;
mod tensor;
mod training;
mod transform;

pub use part::Snapshot;
pub use reshard::{Holding, Message, Reshard};
pub use save::{Process, SaveId};
#[cfg(feature = "python")]
pub(crate) use tensor::Description;
pub use tensor::{Element, Live};
pub use training::{Adam, ParameterGroup, Resumed, Training, Wanted};
pub use transform::Transform;
