//! Plans on a trainer's own tensors: loading, saving, converting in memory, and resharding between processes.

mod buckets;
mod claim;
#[cfg(test)]
mod fingerprints;
mod finish;
mod form;
mod history;
mod holding;
mod load;
mod matching;
mod part;
mod repeat;
mod reshard;
mod save;
mod schedule;
mod tensor;
mod training;
mod transform;

pub use buckets::{Bucket, Buckets, Gathered};
pub use holding::Holding;
pub use part::Snapshot;
pub use reshard::Reshard;
pub use save::{Process, SaveId};
pub use schedule::Message;
#[cfg(feature = "python")]
pub(crate) use tensor::Description;
pub use tensor::{Element, Live};
pub use training::{Adam, ParameterGroup, Resumed, Training, Wanted};
pub use transform::Transform;
