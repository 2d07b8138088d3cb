//! The decoder of FLUX.1's autoencoder, which Z-Image shares.
//!
//! An image's features lie pixel after pixel in state. A convolution is a matmul of each pixel's
//! neighbours, and a graph of its own that runs over one *band* of pixels after another, so that a
//! backend which must lay the neighbours out has room for them. A group norm's statistics and the
//! convolution's activated input are those of the whole image, and come from graphs before it. So
//! bands change no bit, and leave no seams.

use whipcrack_core::Error;
use whipcrack_core::expr::Prim;
use whipcrack_core::formats::F16;
use whipcrack_core::gguf::Gguf;
use whipcrack_core::graph::{Builder, Dim, Element, Graph, Operand, Reduction, Shape, Value};
use whipcrack_core::packing::UNIT;
use whipcrack_core::tensor::{Bytes, Tensor};

use super::{Network, numbered, tensor};
use crate::forward::Visible;

/// The first pixel of a band, which the host writes.
pub const FIRST: &str = "first";
/// The latents, which the host writes, and the three buffers that features rotate through.
pub const FEATURES: [&str; 4] = ["latents", "features 0", "features 1", "features 2"];

/// A diffusion model's latents are `(z - SHIFT) * SCALE`.
const SCALE: f32 = 0.3611;
const SHIFT: f32 = 0.1159;
const GROUPS: usize = 32;
const EPSILON: f32 = 1e-6;
/// Features that pass no norm are divided by this on their way through f16.
const HEADROOM: f32 = 256.0;
/// The most lines of pixels that are added together before a group's values are gathered.
const FOLDED_LINES: usize = 8;

/// A graph, to be run for each band of an image's pixels.
pub struct Pass {
    /// Its rows are a band.
    pub graph: Graph,
    /// The pixels in all bands; one if the graph takes the image whole.
    pub pixels: usize,
}

/// The passes from latents to colours from -1 to 1, and the name of the state that holds those.
pub fn decoder(
    file: &Gguf,
    [height, width]: [usize; 2],
) -> Result<(Vec<Pass>, &'static str), Error> {
    let mut d = Decoder { file, passes: Vec::new() };
    let latents = Features { slot: 0, height, width, channels: channels(file)? };
    let mut x = d.convolve("decoder.conv_in", latents, Input::Latents, None)?;
    x = d.residual("decoder.mid.block_1.", x)?;
    x = d.attention("decoder.mid.attn_1.", x)?;
    x = d.residual("decoder.mid.block_2.", x)?;
    for (index, level) in numbered(file, "decoder.up").iter().enumerate().rev() {
        for block in numbered(file, &format!("{level}block")) {
            x = d.residual(&block, x)?;
        }
        if index > 0 {
            x = d.convolve(&format!("{level}upsample.conv"), x, Input::Doubled, None)?;
        }
    }
    x = d.convolve("decoder.conv_out", x, Input::Normalized("decoder.norm_out"), None)?;
    if x.channels != 3 {
        return Err(Error::Malformed(format!("its decoder gives {} colours", x.channels)));
    }
    Ok((d.passes, FEATURES[x.slot]))
}

/// The channels of the latents that a file decodes.
pub fn channels(file: &Gguf) -> Result<usize, Error> {
    match file.tensor("decoder.conv_in.weight").map(|first| &first.shape[..]) {
        Some(&[_, channels, _, _]) if file.tensor("post_quant_conv.weight").is_none() => {
            Ok(channels)
        }
        _ => Err(Error::Unsupported("it is not FLUX.1's VAE, which Z-Image uses".into())),
    }
}

/// The pixels on the side of a latent.
pub fn enlargement(file: &Gguf) -> usize {
    1 << numbered(file, "decoder.up").len().saturating_sub(1).min(8)
}

#[derive(Clone, Copy)]
struct Features {
    slot: usize,
    height: usize,
    width: usize,
    channels: usize,
}

impl Features {
    fn state(self, g: &Builder) -> Value<'_> {
        let shape = Shape::fixed(&[self.height * self.width, self.channels]);
        g.state(FEATURES[self.slot], Element::F32, shape)
    }

    /// What a convolution reads of them, and after the last pixel one of zeros.
    fn activated(self, g: &Builder) -> Value<'_> {
        let shape = Shape::fixed(&[self.height * self.width + 1, self.channels]);
        g.state("activated", Element::F16, shape)
    }

    /// A place for features that overwrite none of these.
    fn slot_beside(all: &[Self]) -> usize {
        (1..)
            .find(|&slot| all.iter().all(|it| it.slot != slot))
            .expect("there is no end to numbers")
    }
}

/// The pixels of a band. Each call makes them anew, which makes them no step of their own.
fn band(g: &Builder) -> Value<'_> {
    g.iota(Dim::TOKENS) + g.state(FIRST, Element::U32, Shape::fixed(&[1]))
}

/// What a convolution does to its input.
#[derive(Clone, Copy)]
enum Input<'a> {
    /// It undoes the scale of the latents.
    Latents,
    /// It upsamples by two, to the nearest neighbour.
    Doubled,
    /// It applies the group norm of this name, and SiLU.
    Normalized(&'a str),
}

struct Decoder<'a> {
    file: &'a Gguf,
    passes: Vec<Pass>,
}

impl Decoder<'_> {
    fn residual(&mut self, block: &str, x: Features) -> Result<Features, Error> {
        let name = |name: &str| format!("{block}{name}");
        let h = self.convolve(&name("conv1"), x, Input::Normalized(&name("norm1")), None)?;
        let shortcut = Some((name("nin_shortcut"), x));
        self.convolve(&name("conv2"), h, Input::Normalized(&name("norm2")), shortcut)
    }

    /// A 3x3 convolution, plus any shortcut's features, projected if the file has weights for that.
    fn convolve(
        &mut self,
        name: &str,
        x: Features,
        input: Input,
        shortcut: Option<(String, Features)>,
    ) -> Result<Features, Error> {
        self.activate(x, input)?;
        let g = &Builder::default();
        let net = Network { g, file: self.file };
        let (zoom, gain) = if matches!(input, Input::Doubled) { (2, HEADROOM) } else { (1, 1.0) };
        let (height, width) = (zoom * x.height, zoom * x.width);
        let skipped = match &shortcut {
            Some((name, kept)) if self.file.tensor(&format!("{name}.weight")).is_some() => {
                Some(net.biased(name, project(net, name, kept.state(g).gather(band(g)))?)?)
            }
            _ => shortcut.as_ref().map(|(_, kept)| kept.state(g).gather(band(g))),
        };

        // A neighbour before the first row or column wraps round to a large number.
        let (own, tap) = (|| band(g).reshape_rows(&[1]), g.iota(Dim::Fixed(9)));
        let row = own() / width + tap / 3_u32 - 1_u32;
        let column = own().zip(Prim::Rem, width) + tap.zip(Prim::Rem, 3_u32) - 1_u32;
        let is_inside = row.zip(Prim::Less, height).zip(Prim::And, column.zip(Prim::Less, width));
        let places = is_inside.select(row / zoom * x.width + column / zoom, x.height * x.width);
        let neighbours = x.activated(g).gather(places).reshape_rows(&[9 * x.channels]);
        let result = net.biased(name, project(net, name, neighbours)? * gain)?;

        let slot = Features::slot_beside(&[x, shortcut.map_or(x, |(_, kept)| kept)]);
        let y = Features { slot, height, width, channels: result.width() };
        y.state(g).scatter(band(g), skipped.map_or(result, |skipped| result + skipped));
        self.passes.push(Pass { graph: g.finish(None)?, pixels: height * width });
        Ok(y)
    }

    fn activate(&mut self, x: Features, input: Input) -> Result<(), Error> {
        let (g, pixels) = (&Builder::default(), x.height * x.width);
        let values = x.state(g).gather(band(g));
        let values = match input {
            Input::Latents => values / SCALE + SHIFT,
            Input::Doubled => values * HEADROOM.recip(),
            Input::Normalized(norm) => self.normalized(norm, x, values)?.silu(),
        };
        let is_inside = band(g).zip(Prim::Less, pixels).reshape_rows(&[1]);
        x.activated(g).scatter(band(g), is_inside.select(values, 0.0));
        self.passes.push(Pass { graph: g.finish(None)?, pixels: pixels + 1 });
        Ok(())
    }

    /// Self-attention over all pixels, with one head.
    fn attention(&mut self, block: &str, x: Features) -> Result<Features, Error> {
        let (g, pixels) = (&Builder::default(), x.height * x.width);
        let (net, name) = (Network { g, file: self.file }, |name: &str| format!("{block}{name}"));
        let h = self.normalized(&name("norm"), x, x.state(g))?;
        let linear = |part: &str, x| net.biased(&name(part), project(net, &name(part), x)?);
        let head = |part: &str| Ok::<_, Error>(linear(part, h)?.reshape_rows(&[1, x.channels]));
        let visible = Visible { first: None, last: (pixels - 1).value(g), capacity: pixels };
        let mixed = visible.attend(
            "",
            [head("q")?, head("k")?, head("v")?],
            (x.channels as f32).sqrt().recip(),
        );
        let y = Features { slot: Features::slot_beside(&[x]), ..x };
        y.state(g).assign(x.state(g) + linear("proj_out", mixed.reshape_rows(&[x.channels]))?);
        self.passes.push(Pass { graph: g.finish(None)?, pixels: 1 });
        Ok(y)
    }

    /// Some of an image's values after a group norm, for whose statistics this adds a pass.
    fn normalized<'g>(
        &mut self,
        name: &str,
        x: Features,
        values: Value<'g>,
    ) -> Result<Value<'g>, Error> {
        fn statistics(g: &Builder, channels: usize) -> [Value<'_>; 2] {
            ["mean", "gain"].map(|name| g.state(name, Element::F32, Shape::fixed(&[channels])))
        }
        let (g, size) = (&Builder::default(), x.channels / GROUPS);
        // A group's values lie far apart. So a few lines are added first, in the order of memory, and
        // each such sum is reduced apart, so that a group is not left to one workgroup.
        let (folded, len) =
            (FOLDED_LINES.min(1 << x.height.trailing_zeros()), x.width * x.channels);
        let shape = Shape::fixed(&[x.height / folded, folded * len]);
        let lines = g.state(FEATURES[x.slot], Element::F32, shape);
        let line = |n: usize| {
            lines.slice(1, n * len..(n + 1) * len).reshape_rows(&[x.width, GROUPS, size])
        };
        let mean_of = |terms: Vec<Value<'_>>| {
            let sum = terms.into_iter().reduce(|a, b| a + b).expect("there is a line");
            let sum = g
                .state("folded", Element::F32, sum.shape())
                .assign(Value { builder: g, id: sum.id });
            let by_group = sum.permute(&[0, 2, 1, 3]);
            let sums = by_group.reshape_rows(&[GROUPS, x.width * size]).reduce(Reduction::Sum);
            sums.permute(&[2, 1, 0]).reduce(Reduction::Sum) / (x.height * x.width * size) as f32
        };
        let mean = mean_of((0..folded).map(line).collect());
        let squares = (0..folded).map(|n| line(n) - mean).map(|centered| centered * centered);
        let inverse = (mean_of(squares.collect()) + EPSILON).map(Prim::Rsqrt);
        let [mean, inverse] = [mean, inverse].map(|it| {
            it.expand(Shape::fixed(&[1, GROUPS, size])).reshape(Shape::fixed(&[x.channels]))
        });
        let gain = Network { g, file: self.file }.vector(&format!("{name}.weight"), x.channels)?;
        for (state, value) in statistics(g, x.channels).into_iter().zip([mean, inverse * gain]) {
            state.assign(value);
        }
        self.passes.push(Pass { graph: g.finish(None)?, pixels: 1 });

        let [mean, gain] = statistics(values.builder, x.channels);
        let bias = values.builder.constant(tensor(self.file, &format!("{name}.bias"))?);
        Ok((values - mean) * gain + bias)
    }
}

/// A module's filters times rows that hold each tap's channels in turn.
fn project<'g>(net: Network<'g>, name: &str, x: Value<'g>) -> Result<Value<'g>, Error> {
    let filters = tensor(net.file, &format!("{name}.weight"))?;
    let (values, width) = (filters.to_f32(), x.width());
    let (&[outputs, channels, ..], Ok(())) = (&filters.shape[..], net.g.check()) else {
        return Err(Error::Malformed(format!("{filters:?} does not suit its place")));
    };
    if outputs * width != values.len() {
        return Err(Error::Malformed(format!("{filters:?} should take {width} values")));
    }
    let (taps, padded) = (width / channels, width.next_multiple_of(UNIT));
    let mut matrix = vec![0.0; outputs * padded];
    for (row, filter) in matrix.chunks_mut(padded).zip(values.chunks(width)) {
        filter
            .iter()
            .enumerate()
            .for_each(|(n, &value)| row[n % taps * channels + n / taps] = value);
    }
    let mut data = vec![0; F16.size_of(matrix.len())];
    F16.encode(&matrix, &mut data);
    let (shape, data) = (vec![outputs, padded], Bytes::new(data));
    let weights = Tensor { name: filters.name.clone(), format: &F16, shape, data };
    Ok(x.padded(UNIT).linear(net.g.constant(&weights)))
}
