//! What a diagnostic is about, for programs. Its wording may change between releases, and its code does not.

use serde::Serialize;

use super::ErrorKind;

/// The cause of a [`Diagnostic`](super::Diagnostic). In JSON it is spelled in snake case.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Code {
    /// A warning with no narrower code.
    #[default]
    Notice,
    /// An error of [`ErrorKind::Usage`] with no narrower code.
    Usage,
    /// The same for [`ErrorKind::Map`].
    Map,
    /// The same for [`ErrorKind::Checkpoint`].
    Checkpoint,
    /// The same for [`ErrorKind::Io`].
    Io,
    /// The same for [`ErrorKind::Device`].
    Device,
    /// The same for [`ErrorKind::Timeout`].
    Timeout,
    /// The same for [`ErrorKind::Interrupted`].
    Interrupted,
    /// A line of a map cannot be parsed.
    Syntax,
    /// A map uses a name that nothing defines. Fact: `name`.
    UndefinedName,
    /// A name in a map is nearly another. Facts: `name`, `near`.
    Misspelt,
    /// An expression met `none` where it needs a value.
    NoValue,
    /// The config lacks a field that the map needs. Fact: `field`.
    MissingField,
    /// No line of a record covers some fields that have a value. Facts: `record`, `fields`.
    UncoveredFields,
    /// The config and the checkpoint's own record differ. Facts: `name`, `config`, `recorded`.
    Disagreement,
    /// A map's `require` or `fixed` does not hold. Facts, for `fixed`: `field`, `found`.
    Requirement,
    /// A count cannot be divided into the parts that are asked for. Facts: `total`, `parts`.
    Indivisible,
    /// A tensor has another shape than the layout implies. Facts: `tensor`, `expected`, `found`.
    WrongShape,
    /// A rule needs a tensor that is not there. Fact: `tensor`.
    MissingTensor,
    /// No rule claims some tensors. Fact: `tensors`.
    UnclaimedTensors,
    /// No rule gives some tensors of the layout. Fact: `tensors`.
    UnwrittenTensors,
    /// Two rules claim one tensor. Fact: `tensor`.
    Overlap,
    /// Two maps or layouts that a job can see have one name. Fact: `name`.
    NameClash,
    /// A plan would pass a limit on its size.
    TooLarge,
    /// No map is for this framework and model. Facts: `framework`, `model`.
    NoMap,
    /// The files fit several readings that give different weights.
    Ambiguous,
    /// Some ranks' files are not there. Fact: `files`.
    MissingFiles,
    /// A file cannot be what its kind requires.
    Damaged,
    /// A later release wrote the file. Fact: `version`.
    NewerVersion,
    /// Tensors that should be equal are not.
    CopiesDiffer,
    /// The output has no place for some trained values. Fact: `tensors`.
    LostValues,
    /// A map would part or mix the blocks of a quantised weight. Fact: `tensor`.
    SplitBlock,
}

impl From<ErrorKind> for Code {
    fn from(kind: ErrorKind) -> Self {
        match kind {
            ErrorKind::Usage => Self::Usage,
            ErrorKind::Map => Self::Map,
            ErrorKind::Checkpoint => Self::Checkpoint,
            ErrorKind::Io => Self::Io,
            ErrorKind::Device => Self::Device,
            ErrorKind::Timeout => Self::Timeout,
            ErrorKind::Interrupted => Self::Interrupted,
        }
    }
}
