//! Images in prompts: from a file's bytes to pixels, and from those to rows of the language model.
//!
//! In a prompt, all of an image's tokens have one id above any vocabulary, which stands for its
//! pixels. So the prefix cache matches images as it does text.

mod decode;
mod encoder;
mod picture;
mod resize;

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use whipcrack_core::gguf::Gguf;
use whipcrack_models::vision::Vision;
use whipcrack_text::{FIRST_IMAGE, Image};

pub(crate) use self::encoder::{Encoder, EncoderPlan};
pub use self::picture::Picture;
pub(crate) use self::picture::{Span, spans};
use crate::{Error, TextError};

/// The most images in a request, and the most pixels in all of them.
const MAX_IMAGES: usize = 256;
const MAX_PIXELS: u64 = 1 << 29;

/// A mapped projector file (`mmproj`), which lets a [model](crate::Model::with_projector) see.
#[derive(Clone)]
pub struct Projector {
    gguf: Arc<Gguf>,
    pub(crate) vision: Vision,
}

impl Projector {
    /// Opens a file as llama.cpp has them, for Qwen3.5, Gemma 3 or Gemma 4.
    pub fn open(path: &Path) -> Result<Self, Error> {
        Self::new(Gguf::open(path)?)
    }

    #[doc(hidden)]
    pub fn new(gguf: Gguf) -> Result<Self, Error> {
        gguf.require_supported()?;
        Ok(Self { vision: Vision::read(&gguf)?, gguf: Arc::new(gguf) })
    }

    /// Changes the fewest and the most tokens that an image is resized to. Gemma 4 always takes
    /// about the most, and Gemma 3 has one size.
    pub fn with_tokens(self, least: Option<usize>, most: Option<usize>) -> Result<Self, Error> {
        Ok(Self { vision: self.vision.with_tokens(least, most)?, ..self })
    }

    /// Decodes and resizes a request's images, one at a time.
    pub(crate) fn pictures(&self, images: &[Image]) -> Result<Vec<Picture>, TextError> {
        let pixels = images.iter().map(decode::pixels).sum::<Result<u64, _>>()?;
        if images.len() > MAX_IMAGES || pixels > MAX_PIXELS {
            let limit =
                format!("{MAX_IMAGES} images, of {} million pixels", MAX_PIXELS / 1_000_000);
            return Err(TextError::Image(format!("a request may have at most {limit} in all")));
        }
        let picture = |image: &Image| {
            let rgb = decode::rgb(image)?;
            Ok(self.picture(rgb.dimensions().into(), &rgb))
        };
        images.iter().map(picture).collect()
    }

    /// Resizes an image of this width and height, whose pixels are three bytes each.
    #[doc(hidden)]
    pub fn picture(&self, size: [u32; 2], pixels: &[u8]) -> Picture {
        let grid = self.vision.grid(size);
        let (from, to) = (size.map(|it| it as usize), grid.map(|it| it * self.vision.token_side()));
        Picture::new(grid, resize::resize(pixels, from, to, self.vision.encoder.filter))
    }

    /// Whether a picture was made for a projector like this.
    pub(crate) fn takes(&self, picture: &Picture) -> bool {
        picture.len() <= self.vision.tokens[1]
            && picture.pixels.len() == 3 * picture.len() * self.vision.token_side().pow(2)
    }
}

/// A turn's prompt, with the tokens of each picture in place of its number.
pub(crate) fn expand(prompt: Vec<u32>, pictures: &[Picture]) -> Vec<u32> {
    let tokens = |id: u32| match id.checked_sub(FIRST_IMAGE).and_then(|n| pictures.get(n as usize))
    {
        Some(picture) => picture.tokens(),
        None => std::iter::repeat_n(id, 1),
    };
    prompt.into_iter().flat_map(tokens).collect()
}

impl fmt::Debug for Projector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Projector").field("tokens", &self.vision.tokens).finish_non_exhaustive()
    }
}
