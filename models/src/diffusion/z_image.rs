//! Z-Image's transformer. The patches of the latents and the rows of a caption each pass a few
//! layers alone, and then the rest as one sequence. The time scales and gates what the layers do.

use whipcrack_core::Error;
use whipcrack_core::expr::Prim;
use whipcrack_core::gguf::Gguf;
use whipcrack_core::graph::{Builder, Dim, Element, Graph, Pairing, Reduction, Shape, Value};

use super::{Network, numbered, tensor};
use crate::forward::Visible;

/// The latents on the side of a patch.
pub const PATCH: usize = 2;
/// The patches and the caption are each padded to a multiple of this, with a learned row.
pub const MULTIPLE: usize = 32;
/// The text before a prompt, the start of its turn, and the text after it.
pub const TEMPLATE: [&str; 3] = ["<|im_start|>", "user\n", "<|im_end|>\n<|im_start|>assistant\n"];
/// A tensor that no other network has.
pub const MARK: &str = "x_pad_token";

const EPSILON: f32 = 1e-5;
/// Of the last norm, which is a layer norm with no weights.
const FINAL_EPSILON: f32 = 1e-6;
const ROPE_BASE: f64 = 256.0;
/// The eighths of a head that RoPE rotates by the place in the caption, the row and the column.
const ROPE_EIGHTHS: [usize; 3] = [2, 3, 3];
const TIME_WIDTH: usize = 256;

/// The names of the state that the host writes and reads.
pub mod state {
    /// The rows that enter: patches, or a caption's.
    pub const INPUT: &str = "input";
    /// How many of a run's rows are no padding, its last row, and its place in the whole sequence.
    pub const BOUNDS: &str = "bounds";
    /// Each row's [rotations](super::Transformer::rotations).
    pub const ROTATIONS: &str = "rotations";
    /// The [time](super::time).
    pub const TIME: &str = "time";
    /// Each row's prediction, which for a patch points away from the noise.
    pub const OUTPUT: &str = "output";
}

/// The sizes of a transformer's file.
#[derive(Clone, Copy)]
pub struct Transformer {
    /// Of the latents.
    pub channels: usize,
    /// Of the text encoder's rows.
    pub caption_width: usize,
    width: usize,
    head_size: usize,
}

/// The graphs of one evaluation, in order.
#[derive(Clone, Copy)]
pub enum Stage {
    /// The patches alone.
    Patches,
    /// The caption alone.
    Caption,
    /// Both.
    Joint,
}

impl Transformer {
    /// Reads and checks a file.
    pub fn read(file: &Gguf) -> Result<Self, Error> {
        if file.tensor(MARK).is_none() {
            return Err(Error::Unsupported("it is not Z-Image's transformer".into()));
        }
        let patches = tensor(file, "x_embedder.weight")?;
        let (width, head_size) =
            (patches.rows(), tensor(file, "layers.0.attention.q_norm.weight")?.width());
        let caption_width = tensor(file, "cap_embedder.0.weight")?.width();
        if !head_size.is_multiple_of(16) || !width.is_multiple_of(head_size) {
            return Err(Error::Malformed(format!("its heads have {head_size} of {width} values")));
        }
        Ok(Self { channels: patches.width() / PATCH.pow(2), caption_width, width, head_size })
    }

    /// The cosines and sines for some rows, each by its place in the caption, its row and its column.
    pub fn rotations(self, places: &[[usize; 3]]) -> Vec<f32> {
        let tables = [0, 1, 2].map(|axis| {
            let pairs = self.head_size * ROPE_EIGHTHS[axis] / 16;
            let of_place = |at: usize| {
                let angle = |n: usize| at as f64 * ROPE_BASE.powf(-(n as f64) / pairs as f64);
                let angles = (0..pairs).map(angle);
                Vec::from_iter(angles.flat_map(|angle| [angle.cos() as f32, angle.sin() as f32]))
            };
            let last = places.iter().map(|place| place[axis]).max().unwrap_or(0);
            Vec::from_iter((0..=last).map(of_place))
        });
        let parts = places.iter().flat_map(|place| [0, 1, 2].map(|n| &tables[n][place[n]][..]));
        Vec::from_iter(parts).concat()
    }

    /// The graph of a stage, for sequences of up to `capacity` rows in all.
    pub fn graph(self, file: &Gguf, stage: Stage, capacity: usize) -> Result<Graph, Error> {
        let g = &Builder::default();
        let net = Network { g, file };
        let rows = |name: &str, width: usize| {
            g.state(name, Element::F32, Shape::new(Dim::TOKENS, &[width]))
        };
        let bounds = g.state(state::BOUNDS, Element::U32, Shape::fixed(&[3]));
        let [count, last, offset] = [0, 1, 2].map(|n| bounds.slice(0, n..n + 1));
        let layers = Layers {
            net,
            head_size: self.head_size,
            rotations: rows(state::ROTATIONS, self.head_size),
            visible: Visible { first: None, last, capacity },
        };
        let time = || {
            let waves = g.state(state::TIME, Element::F32, Shape::fixed(&[1, TIME_WIDTH]));
            net.linear("t_embedder.mlp.2", net.linear("t_embedder.mlp.0", waves)?.silu())
        };
        let (sequence, own) = (
            g.state("sequence", Element::F32, Shape::fixed(&[capacity, self.width])),
            g.iota(Dim::TOKENS),
        );
        let padded = |x: Value<'_>, name: &str| {
            let is_real = own.zip(Prim::Less, count).reshape_rows(&[1]);
            Ok::<_, Error>(
                is_real.select(Value { builder: g, id: x.id }, net.vector(name, self.width)?),
            )
        };
        match stage {
            Stage::Patches => {
                let x =
                    net.linear("x_embedder", rows(state::INPUT, self.channels * PATCH.pow(2)))?;
                sequence.scatter(
                    own + offset,
                    layers.apply("noise_refiner", padded(x, MARK)?, Some(time()?))?,
                )
            }
            Stage::Caption => {
                let x = layers.norm("cap_embedder.0", rows(state::INPUT, self.caption_width))?;
                let x = padded(net.linear("cap_embedder.1", x)?, "cap_pad_token")?;
                sequence.scatter(own + offset, layers.apply("context_refiner", x, None)?)
            }
            Stage::Joint => {
                let time = time()?;
                let x = layers.apply("layers", sequence.gather(own), Some(time))?;
                let normal =
                    (x - x.reduce(Reduction::Sum) / self.width as f32).rms_norm(FINAL_EPSILON);
                let scale = net.linear("final_layer.adaLN_modulation.1", time.silu())? + 1.0;
                let output = net.linear("final_layer.linear", normal * scale)?;
                rows(state::OUTPUT, self.channels * PATCH.pow(2)).assign(output)
            }
        };
        Ok(g.finish(None)?)
    }
}

/// The sinusoidal timestep embedding of a noise level: cosines and then sines, of a time that goes
/// from zero in pure noise to a thousand.
pub fn time(sigma: f32) -> Vec<f32> {
    let half = TIME_WIDTH / 2;
    let angle = |n: usize| 1e3 * (1.0 - f64::from(sigma)) * 1e4_f64.powf(-(n as f64) / half as f64);
    [f64::cos, f64::sin].iter().flat_map(|wave| (0..half).map(|n| wave(angle(n)) as f32)).collect()
}

#[derive(Clone, Copy)]
struct Layers<'g> {
    net: Network<'g>,
    head_size: usize,
    rotations: Value<'g>,
    visible: Visible<'g>,
}

impl<'g> Layers<'g> {
    /// Each branch has a norm on both sides. With a time, that scales the first and gates the second.
    fn apply(
        &self,
        list: &str,
        mut x: Value<'g>,
        time: Option<Value<'g>>,
    ) -> Result<Value<'g>, Error> {
        for layer in numbered(self.net.file, list) {
            let modulation =
                time.map(|time| self.net.linear(&format!("{layer}adaLN_modulation.0"), time));
            let (modulation, width) = (modulation.transpose()?, x.width());
            let part = |n: usize| modulation.map(|all| all.slice(1, n * width..(n + 1) * width));
            for (n, branch) in ["attention", "ffn"].into_iter().enumerate() {
                let h = self.norm(&format!("{layer}{branch}_norm1"), x)?;
                let h = part(2 * n).map_or(h, |scale| h * (scale + 1.0));
                let h = if n == 0 { self.attention(&layer, h) } else { self.ffn(&layer, h) }?;
                let h = self.norm(&format!("{layer}{branch}_norm2"), h)?;
                x = x + part(2 * n + 1).map_or(h, |gate| h * gate.map(Prim::Tanh));
            }
        }
        Ok(x)
    }

    fn attention(&self, layer: &str, x: Value<'g>) -> Result<Value<'g>, Error> {
        let (Self { net, head_size, .. }, width) = (*self, x.width());
        let name = |name: &str| format!("{layer}attention.{name}");
        let heads = |n: usize| {
            let projected = match net.file.tensor(&name("qkv.weight")) {
                Some(all) if all.rows() == 3 * width => {
                    x.linear(net.g.constant(&all.shard(n * width..(n + 1) * width)))
                }
                _ => net.linear(&name(["to_q", "to_k", "to_v"][n]), x)?,
            };
            Ok::<_, Error>(projected.reshape_rows(&[width / head_size, head_size]))
        };
        let q = self.norm(&name("q_norm"), heads(0)?)?.rope(self.rotations, Pairing::Adjacent);
        let k = self.norm(&name("k_norm"), heads(1)?)?.rope(self.rotations, Pairing::Adjacent);
        let mixed = self.visible.attend("", [q, k, heads(2)?], (head_size as f32).sqrt().recip());
        net.linear(&name("out"), mixed.reshape_rows(&[width]))
    }

    fn ffn(&self, layer: &str, x: Value<'g>) -> Result<Value<'g>, Error> {
        let linear =
            |n: usize, x: Value<'g>| self.net.linear(&format!("{layer}feed_forward.w{n}"), x);
        linear(2, linear(1, x)?.silu() * linear(3, x)?)
    }

    fn norm(&self, name: &str, x: Value<'g>) -> Result<Value<'g>, Error> {
        Ok(x.rms_norm(EPSILON) * self.net.vector(&format!("{name}.weight"), x.width())?)
    }
}
