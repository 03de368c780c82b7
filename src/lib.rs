//! Moves a model's weights between frameworks and parallel layouts.
//!
//! - [`convert()`] and [`Map::apply`] convert checkpoints, as the `mapc` command does.
//! - A [`Plan`] is a map compiled for one model. In a trainer it loads, saves and reshards [`Live`] tensors.
//!
//! ```
//! let mut options = mapc::Options::default();
//! options.dry_run = true;
//! let report = mapc::convert("examples/collie-llama", "hf", &options)?;
//! assert_eq!((report.from.as_str(), report.from_mesh.tp), ("collie.llama", 2));
//! # Ok::<(), mapc::Error>(())
//! ```

// Much of what the command's tools use has no other caller.
#![cfg_attr(not(feature = "cli"), allow(dead_code, unused_imports))]

#[cfg(target_endian = "big")]
compile_error!("checkpoints are little-endian, and mapc copies their bytes as they are");

#[macro_use]
mod error;

#[cfg(feature = "cli")]
mod cli;
mod compile;
mod convert;
mod dtype;
mod format;
mod io;
mod limits;
mod live;
mod marked;
mod mesh;
mod output;
mod plan;
#[cfg(feature = "python")]
mod python;
mod runtime;
mod store;
mod stored;
mod syntax;
mod tensor;
mod text;
mod threads;
#[cfg(feature = "cli")]
mod tools;
mod view;

#[cfg(feature = "cli")]
pub use cli::run_command;
pub use convert::{LargestError, Lora, Map, Options, Plan, Report, average, convert, read_config};
pub use dtype::DType;
pub use error::{Code, Diagnostic, Error, ErrorKind, Label, Result};
pub use live::{
    Adam, Bucket, Buckets, Element, Gathered, Holding, Live, Message, ParameterGroup, Process, Reshard, Resumed,
    SaveId, Snapshot, Training, Transform, Wanted,
};
pub use mesh::{Mesh, Rank, Slot};
pub use output::Worker;
pub use runtime::{Device, Progress, Resources, release_gpu_buffers};
pub use store::save::Extent;
/// The array types that [`Live`] takes.
pub use {half, ndarray};
