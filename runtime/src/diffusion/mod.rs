//! Images from text, by Z-Image.
//!
//! A [`Pipeline`] makes an image from a [`Recipe`] in one call, or stage by stage. Between the
//! stages are [tensors](crate::tensor), so a sampler of one's own is a few operators around
//! [`Pipeline::velocity`].

mod decoder;
#[cfg(not(whipcrack_minimal))]
mod files;
mod noise;
mod pipeline;
mod png;
mod recipe;
mod sampler;
mod transformer;

#[cfg(not(whipcrack_minimal))]
pub use self::files::Files;
pub use self::pipeline::{Pipeline, Progress};
#[doc(hidden)]
pub use self::png::png_text;
pub use self::recipe::Recipe;
pub use self::sampler::{Sampler, Schedule};
