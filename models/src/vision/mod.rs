//! Vision encoders, from llama.cpp's projector files: one to a file, as the families are.
//!
//! An image is resized to a grid of tokens, each of which is a square of patches. An encoder has a
//! row for each patch, token after token, and gives a row of the language model for each token.

mod gemma3;
mod gemma4;
mod qwen35;
mod tower;

use whipcrack_core::Error;
use whipcrack_core::gguf::Gguf;
use whipcrack_core::graph::{Builder, Element, Graph, Value};

use self::tower::Tower;
use crate::forward::{Keys, Sight, unsupported};

/// The most patches in an image, which all see each other.
const MAX_PATCHES: usize = 1 << 16;
/// The most pixels on the side of a token.
const MAX_TOKEN_SIDE: usize = 256;
const MAX_LAYERS: usize = 256;

static ENCODERS: [&Encoder; 3] = [&qwen35::QWEN35, &gemma3::GEMMA3, &gemma4::GEMMA4];

/// The names of the state that the host writes and reads.
pub mod state {
    /// Each patch's pixels: the red ones row by row, then the green and the blue, and zeros up to a
    /// whole unit.
    pub const PIXELS: &str = "pixels";
    /// Each patch's column and row.
    pub const PLACES: [&str; 2] = ["x", "y"];
    /// The image's columns and rows of patches.
    pub const GRID: &str = "grid";
    /// Each token's row for the language model.
    pub const OUTPUT: &str = "output";
}

/// How pixels are weighed when an image is resized.
#[derive(Clone, Copy)]
pub enum Filter {
    /// A triangle.
    Bilinear,
    /// Catmull and Rom's spline.
    Bicubic,
}

/// A kind of projector file.
pub struct Encoder {
    /// The value of `projector_type`.
    kind: &'static str,
    /// The families that it goes with.
    families: &'static [&'static str],
    /// The text before an image's rows in a prompt, and after them.
    pub frame: [&'static str; 2],
    /// The filter that it was trained with.
    pub filter: Filter,
    /// The key for the patches on the side of a token, and its default.
    merge: (&'static str, usize),
    /// The fewest and the most tokens of an image, by default; absent if all have one size.
    tokens: Option<[usize; 2]>,
    /// The columns and rows of tokens, for an image's width and height.
    grid: fn(&Vision, [f64; 2]) -> [usize; 2],
    /// What images change in the language model's attention.
    sight: fn(Keys) -> Result<Sight, Error>,
    forward: for<'g> fn(&Tower<'g>) -> Result<Value<'g>, Error>,
}

/// What a projector file states.
#[derive(Clone)]
pub struct Vision {
    /// Its kind.
    pub encoder: &'static Encoder,
    /// The pixels on the side of a patch.
    pub patch: usize,
    /// The patches on the side of a token.
    pub merge: usize,
    /// The fewest and the most tokens of an image.
    pub tokens: [usize; 2],
    /// The mean of each colour, from 0 to 1, and its deviation.
    pub colours: [[f32; 3]; 2],
    /// The width of the language model.
    pub output_width: usize,
    /// The pixels on the side of the image that the positions were learned for.
    image_size: usize,
    width: usize,
    heads: usize,
    layers: usize,
    epsilon: f32,
}

/// Whether some encoder goes with a family.
pub fn can_see(architecture: &str) -> bool {
    ENCODERS.iter().any(|encoder| encoder.families.contains(&architecture))
}

impl Vision {
    /// Reads and checks a projector file.
    pub fn read(gguf: &Gguf) -> Result<Self, Error> {
        let keys = Keys::of(gguf)?;
        let kind = keys.optional("vision.projector_type")?.or(keys.optional("projector_type")?);
        let kind: &str = kind.ok_or_else(|| Error::Invalid("it is no vision projector".into()))?;
        let encoder = *ENCODERS
            .iter()
            .find(|encoder| encoder.kind == kind)
            .ok_or_else(|| unsupported(&format!("a projector of type {kind:?}")))?;
        let patch = keys.size_up_to("vision.patch_size", MAX_TOKEN_SIDE)?;
        let merge = keys.size(encoder.merge.0, Some(encoder.merge.1))?;
        if patch * merge > MAX_TOKEN_SIDE {
            return Err(keys.malformed(encoder.merge.0, merge));
        }
        let colours = |name: &str| {
            // A converter writes the numbers in the type that the checkpoint spells them in.
            let whole = keys.optional::<&[i32]>(name).ok().flatten();
            let listed = match whole {
                Some(whole) => whole.iter().map(|&number| number as f32).collect(),
                None => keys.optional::<&[f32]>(name)?.unwrap_or_default().to_vec(),
            };
            let listed = listed.try_into().ok();
            listed.ok_or_else(|| keys.malformed(name, "not three numbers"))
        };
        let image_size = keys.size("vision.image_size", None)?;
        let vision = Self {
            encoder,
            patch,
            merge,
            tokens: encoder.tokens.unwrap_or([(image_size / (patch * merge)).pow(2); 2]),
            colours: [colours("vision.image_mean")?, colours("vision.image_std")?],
            output_width: keys.size("vision.projection_dim", None)?,
            image_size,
            width: keys.size("vision.embedding_length", None)?,
            heads: keys.size("vision.attention.head_count", None)?,
            layers: keys.size_up_to("vision.block_count", MAX_LAYERS)?,
            epsilon: keys.optional_factor("vision.attention.layer_norm_epsilon")?.unwrap_or(1e-6),
        };
        if vision.colours[1].contains(&0.0) {
            return Err(keys.malformed("vision.image_std", "zero"));
        }
        vision.with_tokens(None, None)
    }

    /// The same with other limits on an image's tokens, unless all images have one size.
    pub fn with_tokens(mut self, least: Option<usize>, most: Option<usize>) -> Result<Self, Error> {
        if self.encoder.tokens.is_some() {
            let most = most.unwrap_or(self.tokens[1].max(least.unwrap_or(0)));
            self.tokens = [least.unwrap_or(self.tokens[0].min(most)), most];
        }
        let ([least, most], limit) = (self.tokens, MAX_PATCHES / self.merge.pow(2));
        if !(1 <= least && least <= most && most <= limit) {
            let fault =
                format!("an image can have from 1 to {limit} tokens, not {least} to {most}");
            return Err(Error::Invalid(fault));
        }
        Ok(self)
    }

    /// The columns and rows of tokens that an image of this width and height is resized to.
    pub fn grid(&self, size: [u32; 2]) -> [usize; 2] {
        let [columns, rows] =
            (self.encoder.grid)(self, size.map(f64::from)).map(|side| side.max(1));
        // A very narrow image keeps one token across, and its length gives way.
        let most = self.tokens[1];
        match columns > rows {
            true => [columns.min(most / rows.min(most)), rows.min(most)],
            false => [columns.min(most), rows.min(most / columns.min(most))],
        }
    }

    /// What a language model must do for its images, if the two go together.
    pub fn sight(&self, model: &Gguf, width: usize) -> Result<Sight, Error> {
        let family: &str = model.metadata.get("general.architecture")?;
        if !self.encoder.families.contains(&family) || width != self.output_width {
            let (families, own) = (self.encoder.families.join(" or "), self.output_width);
            return Err(Error::Invalid(format!(
                "it is for a {families} of width {own}, and the model is a {family} of width {width}"
            )));
        }
        Ok(Sight { most_tokens: self.tokens[1], ..(self.encoder.sight)(Keys::of(model)?)? })
    }

    /// The graph from an image's patches to its tokens.
    pub fn graph(&self, gguf: &Gguf) -> Result<Graph, Error> {
        let g = &Builder::default();
        let rows = (self.encoder.forward)(&Tower::new(g, gguf, self))?;
        g.check()?;
        if rows.width() != self.output_width {
            return Err(Error::Malformed(format!("its rows have {} values", rows.width())));
        }
        g.state(state::OUTPUT, Element::F32, rows.shape()).assign(rows);
        Ok(g.finish(None)?)
    }

    /// The pixels on the side of a token.
    pub fn token_side(&self) -> usize {
        self.patch * self.merge
    }

    /// The most patches in an image.
    fn most_patches(&self) -> usize {
        self.tokens[1] * self.merge.pow(2)
    }
}

#[cfg(test)]
mod tests {
    use whipcrack_core::tensor::Bytes;

    use super::*;
    use crate::tiny::tiny_projector;

    #[test]
    fn heads_too_small_to_rotate_are_refused() {
        for family in ["qwen35", "gemma4"] {
            let mut file = Gguf::from_bytes(Bytes::new(tiny_projector(family))).unwrap();
            file.metadata.insert("clip.vision.attention.head_count", 1000_u32);
            assert!(Vision::read(&file).unwrap().graph(&file).is_err());
        }
    }

    #[test]
    fn grids_keep_an_image_s_shape_within_the_limits() {
        let grids = |family: &str| {
            let file = Gguf::from_bytes(Bytes::new(tiny_projector(family))).unwrap();
            let vision = Vision::read(&file).unwrap();
            [[640, 480], [4000, 3000], [10, 30], [60000, 1]].map(|size| vision.grid(size))
        };
        assert_eq!(grids("qwen35"), [[20, 15], [36, 27], [5, 14], [1024, 1]]);
        assert_eq!(grids("gemma3"), [[6, 6]; 4]);
        assert_eq!(grids("gemma4"), [[19, 14], [19, 14], [9, 28], [280, 1]]);
    }
}
