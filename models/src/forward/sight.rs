//! What images change in a language model: its embeddings, its RoPE positions, and what a row sees.

use whipcrack_core::expr::Prim;
use whipcrack_core::graph::{Element, Shape, Value};
use whipcrack_core::plan::Role;
use whipcrack_core::tensor::Tensor;

use super::{Rows, state};

/// How a model reads the rows of an image.
#[derive(Clone, Copy, Default)]
pub struct Sight {
    /// The most of them.
    pub most_tokens: usize,
    /// With multi-section RoPE, the pairs that rotate by a token's row and by its column. An image then
    /// takes only as many positions as its longer side has tokens.
    pub sections: Option<[usize; 2]>,
    /// Whether each sees the later ones too, in the layers that see every position.
    pub is_whole_in_global: bool,
    /// The same in the layers that see a window.
    pub is_whole_in_windowed: bool,
}

impl Sight {
    /// Whether an image must end in the run that it starts in.
    pub fn is_whole(self) -> bool {
        self.is_whole_in_global || self.is_whole_in_windowed
    }
}

impl<'g> Rows<'g> {
    /// A prompt's embeddings, with the encoder's rows in place of those that stand for an image.
    pub(super) fn with_images(self, embeddings: Value<'g>) -> Value<'g> {
        let images = self.tokens.builder.state(state::IMAGE_ROWS, Element::F32, embeddings.shape());
        let is_text = self.input(state::IMAGE_ENDS).reshape_rows(&[1]).zip(Prim::Equal, 0_u32);
        is_text.select(embeddings, images)
    }

    /// Each row's entry of a RoPE table, whose pairs go to time, rows and columns in turn for as long
    /// as those have any left. Text has one position for all three.
    pub(super) fn sectioned_rope(
        self,
        table: Value<'g>,
        sections: [usize; 2],
        (role, sequences): (Role, usize),
    ) -> Value<'g> {
        let g = table.builder;
        if role == Role::Decode {
            let lags = g.state(state::ROPE_LAGS, Element::U32, Shape::fixed(&[sequences]));
            return table.gather(self.positions - lags.gather(self.sequences));
        }
        let axis = |column: usize| match (column / 2 % 3, column / 2 / 3) {
            (axis @ 1.., round) if round < sections[axis - 1] => axis as f32,
            _ => 0.0,
        };
        let axes = Vec::from_iter((0..table.width()).map(axis));
        let axes = g.constant(&Tensor::from_f32("rope axes", &[axes.len()], &axes));
        let [time, row, column] = state::ROPE_POSITIONS.map(|name| table.gather(self.input(name)));
        axes.zip(Prim::Equal, 0.0).select(time, axes.zip(Prim::Equal, 1.0).select(row, column))
    }
}
