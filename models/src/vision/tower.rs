//! The terms that a vision encoder writes its equations in.

use whipcrack_core::Error;
use whipcrack_core::expr::Prim;
use whipcrack_core::gguf::Gguf;
use whipcrack_core::graph::{Builder, Dim, Element, Reduction, Shape, Value};
use whipcrack_core::packing::UNIT;
use whipcrack_core::tensor::{Bytes, Tensor};

use super::{Vision, state};
use crate::forward::{Rope, Visible};

pub(super) struct Tower<'g> {
    pub vision: &'g Vision,
    /// Each patch's column and row.
    pub places: [Value<'g>; 2],
    /// The image's columns and rows of patches.
    pub grid: [Value<'g>; 2],
    pub g: &'g Builder,
    gguf: &'g Gguf,
    rows: Dim,
}

impl<'g> Tower<'g> {
    pub fn new(g: &'g Builder, gguf: &'g Gguf, vision: &'g Vision) -> Self {
        let rows = Dim::TOKENS.times(vision.merge.pow(2));
        let places = state::PLACES.map(|name| g.state(name, Element::U32, Shape::new(rows, &[])));
        let grid = g.state(state::GRID, Element::U32, Shape::fixed(&[2]));
        Self { vision, places, grid: [0, 1].map(|n| grid.slice(0, n..n + 1)), g, gguf, rows }
    }

    /// How the names of each layer's tensors begin.
    pub fn layers(&self) -> impl Iterator<Item = String> {
        (0..self.vision.layers).map(|index| format!("v.blk.{index}."))
    }

    /// Each patch's pixels.
    pub fn pixels(&self) -> Value<'g> {
        let width = (3 * self.vision.patch.pow(2)).next_multiple_of(UNIT);
        self.g.state(state::PIXELS, Element::F32, Shape::new(self.rows, &[width]))
    }

    /// A convolution whose stride is its kernel's size, which makes it a matmul of the patches.
    pub fn convolve(&self, name: &str, pixels: Value<'g>) -> Result<Value<'g>, Error> {
        let (&Vision { width, patch, .. }, kernels) = (self.vision, self.tensor(name)?);
        if kernels.shape != [width, 3, patch, patch] {
            return Err(Error::Malformed(format!("{name} is {:?}", kernels.shape)));
        }
        let matrix = Tensor { shape: vec![width, 3 * patch * patch], ..kernels.clone() };
        Ok(pixels.linear(self.g.constant(&padded(&matrix))))
    }

    /// The learned vectors of the positions.
    pub fn positions(&self) -> Result<Value<'g>, Error> {
        let table = self.tensor("v.position_embd.weight")?;
        Ok(self.g.constant(&table.shard(0..table.rows())))
    }

    /// A projection, with its bias and the bounds on both its sides if the file has those.
    pub fn linear(&self, name: &str, x: Value<'g>) -> Result<Value<'g>, Error> {
        let bounded = |x: Value<'g>, side: &str| {
            let bound = |end: &str| self.optional(&format!("{name}.{side}_{end}"));
            let x = bound("min").map_or(x, |least| x.zip(Prim::Max, least));
            bound("max").map_or(x, |most| x.zip(Prim::Min, most))
        };
        let weights = self.g.constant(&padded(self.tensor(&format!("{name}.weight"))?));
        let y = bounded(x, "input").padded(UNIT).linear(weights);
        Ok(bounded(self.biased(name, y), "output"))
    }

    /// Adds a module's bias, if it has one.
    pub fn biased(&self, name: &str, x: Value<'g>) -> Value<'g> {
        self.optional(&format!("{name}.bias")).map_or(x, |bias| x + bias)
    }

    pub fn rms_norm(&self, name: &str, x: Value<'g>) -> Result<Value<'g>, Error> {
        let gain = self.g.constant(self.tensor(&format!("{name}.weight"))?);
        Ok(x.rms_norm(self.vision.epsilon) * gain)
    }

    pub fn layer_norm(&self, name: &str, x: Value<'g>) -> Result<Value<'g>, Error> {
        let centered = x - x.reduce(Reduction::Sum) / x.width() as f32;
        Ok(self.biased(name, self.rms_norm(name, centered)?))
    }

    /// A row of all heads as `[patches, heads, size]`.
    pub fn heads(&self, x: Value<'g>) -> Value<'g> {
        x.reshape_rows(&[self.vision.heads, self.head_size()])
    }

    pub fn head_size(&self) -> usize {
        self.vision.width / self.vision.heads
    }

    /// The RoPE tables of half a head, for each patch's column and for its row.
    pub fn rotations(&self, base: f64) -> Result<[Value<'g>; 2], Error> {
        let longest = self.vision.tokens[1] * self.vision.merge;
        let table = Rope::plain(base, self.head_size() / 2)?.table("v.rope table", longest);
        Ok(self.places.map(|place| self.g.constant(&table).gather(place)))
    }

    /// Attention of every patch to all, as one row of heads. The layers reuse one cache.
    pub fn attend(&self, heads: [Value<'g>; 3], scale: f32) -> Value<'g> {
        let (last, capacity) = (self.grid[0] * self.grid[1] - 1_u32, self.vision.most_patches());
        Visible { first: None, last, capacity }
            .attend("", heads, scale)
            .reshape_rows(&[self.vision.width])
    }

    /// The rows of each token's patches, side by side.
    pub fn merged(&self, x: Value<'g>) -> Value<'g> {
        x.reshape(Shape::new(Dim::TOKENS, &[self.vision.merge.pow(2) * x.width()]))
    }

    /// Their mean.
    pub fn pooled(&self, x: Value<'g>) -> Value<'g> {
        let (merged, count, width) = (self.merged(x), self.vision.merge.pow(2), x.width());
        let patch = |n: usize| merged.slice(1, n * width..(n + 1) * width);
        (1..count).fold(patch(0), |sum, n| sum + patch(n)) / count as f32
    }

    /// A tensor, by its whole name, if the file has it.
    pub fn optional(&self, name: &str) -> Option<Value<'g>> {
        self.gguf.tensor(name).map(|tensor| self.g.constant(tensor))
    }

    pub fn tensor(&self, name: &str) -> Result<&'g Tensor, Error> {
        self.gguf.tensor(name).ok_or_else(|| Error::Malformed(format!("{name} is missing")))
    }
}

/// A matrix whose rows are whole units, as matmuls need. Only floats can fall short of that, and
/// their zero is bytes of zero.
fn padded(matrix: &Tensor) -> Tensor {
    let (format, width) = (matrix.format, matrix.width().next_multiple_of(UNIT));
    if width == matrix.width() {
        return matrix.clone();
    }
    let mut data = vec![0; matrix.rows() * format.size_of(width)];
    let rows = matrix.data.chunks(format.size_of(matrix.width()));
    for (longer, row) in data.chunks_mut(format.size_of(width)).zip(rows) {
        longer[..row.len()].copy_from_slice(row);
    }
    Tensor { shape: vec![matrix.rows(), width], data: Bytes::new(data), ..matrix.clone() }
}
