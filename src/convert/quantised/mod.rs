//! Quantised weights. Maps see only dense ones: `decode` comes before a route, and `encode` or `follow` after it.

mod decode;
mod encode;
mod follow;
mod formats;
mod reader;
mod request;
mod scheme;
mod weight;

pub use decode::{Decoded, decode, forget_idle_scheme, is_activation_scale};
pub use encode::{Encoded, encode};
pub use follow::{ADVICE, follow};
pub use request::check_name;
pub use scheme::{FIELD, remove_from, stated_in};
pub use weight::Decoding;

/// Whether a file beside quantised weights describes their quantisation.
pub fn is_description(file: &str) -> bool {
    ["hf_quant_config.", "quantize_config.", "quant_config.", "quantization.", "recipe.yaml"]
        .iter()
        .any(|start| file.starts_with(start))
}
