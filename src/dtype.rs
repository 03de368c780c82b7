//! Element types, and their names in each format.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::error::Error;

macro_rules! dtypes {
    ($($variant:ident $size:literal $torch:literal $safetensors:literal $storage:literal,)*) => {
        /// The type of a tensor's elements. It prints and parses under torch's names.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = concat!("`torch.", $torch, "`")] #[serde(rename = $torch)] $variant,)*
        }

        const TABLE: &[Row] = &[$(Row {
            dtype: DType::$variant, size: $size, torch: $torch, safetensors: $safetensors, storage: $storage
        },)*];
    };
}

/// An empty name means that the format has none for this type.
struct Row {
    dtype: DType,
    size: u64,
    torch: &'static str,
    safetensors: &'static str,
    storage: &'static str,
}

dtypes! {
    F64 8 "float64" "F64" "DoubleStorage",
    F32 4 "float32" "F32" "FloatStorage",
    F16 2 "float16" "F16" "HalfStorage",
    BF16 2 "bfloat16" "BF16" "BFloat16Storage",
    F8E4M3 1 "float8_e4m3fn" "F8_E4M3" "",
    F8E5M2 1 "float8_e5m2" "F8_E5M2" "",
    F8E4M3Fnuz 1 "float8_e4m3fnuz" "F8_E4M3FNUZ" "",
    F8E5M2Fnuz 1 "float8_e5m2fnuz" "F8_E5M2FNUZ" "",
    F8E8M0 1 "float8_e8m0fnu" "F8_E8M0" "",
    F4x2 1 "float4_e2m1fn_x2" "F4" "",
    I64 8 "int64" "I64" "LongStorage",
    I32 4 "int32" "I32" "IntStorage",
    I16 2 "int16" "I16" "ShortStorage",
    I8 1 "int8" "I8" "CharStorage",
    U64 8 "uint64" "U64" "",
    U32 4 "uint32" "U32" "",
    U16 2 "uint16" "U16" "",
    U8 1 "uint8" "U8" "ByteStorage",
    Bool 1 "bool" "BOOL" "BoolStorage",
    C32 4 "complex32" "" "",
    C64 8 "complex64" "C64" "ComplexFloatStorage",
    C128 16 "complex128" "" "ComplexDoubleStorage",
}

impl DType {
    fn row(self) -> &'static Row {
        &TABLE[self as usize]
    }

    fn find(name: &str, column: fn(&Row) -> &str) -> Option<Self> {
        TABLE.iter().find(|row| !name.is_empty() && column(row) == name).map(|row| row.dtype)
    }

    /// Bytes per element.
    pub fn size(self) -> u64 {
        self.row().size
    }

    /// Whether mapc casts to and from it. Narrower floats mean nothing without their scales.
    pub(crate) fn is_castable(self) -> bool {
        matches!(self, Self::F64 | Self::F32 | Self::F16 | Self::BF16)
    }

    /// Whether every value of `other` is one of this type too.
    pub(crate) fn holds_all_of(self, other: Self) -> bool {
        self == other || self.is_castable() && other.is_castable() && self.size() > other.size()
    }

    /// Whether a finite value of `other` can be too large for this type.
    pub(crate) fn can_overflow_from(self, other: Self) -> bool {
        !self.holds_all_of(other) && (self, other) != (Self::BF16, Self::F16)
    }

    pub(crate) fn safetensors_name(self) -> Option<&'static str> {
        Some(self.row().safetensors).filter(|name| !name.is_empty())
    }

    pub(crate) fn storage_class(self) -> Option<&'static str> {
        Some(self.row().storage).filter(|name| !name.is_empty())
    }

    pub(crate) fn from_torch(name: &str) -> Option<Self> {
        Self::find(name, |row| row.torch)
    }

    pub(crate) fn from_safetensors(name: &str) -> Option<Self> {
        Self::find(name, |row| row.safetensors)
    }

    pub(crate) fn from_storage_class(name: &str) -> Option<Self> {
        Self::find(name, |row| row.storage)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.row().torch)
    }
}

impl FromStr for DType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        match name.to_lowercase().trim_start_matches("torch.") {
            "f64" | "fp64" | "double" => Ok(Self::F64),
            "f32" | "fp32" | "float" => Ok(Self::F32),
            "f16" | "fp16" | "half" => Ok(Self::F16),
            "bf16" => Ok(Self::BF16),
            "q8_0" | "q4_0" => {
                Err(err!(Usage, "`{name}` is no dtype").help(format!("for GGUF, use --quantize {name}")))
            }
            other => Self::from_torch(other).ok_or_else(|| {
                err!(Usage, "unknown dtype `{name}`")
                    .help(crate::text::suggest(other, TABLE.iter().map(|row| row.torch)))
            }),
        }
    }
}
