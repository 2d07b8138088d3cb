//! Low-rank adapters (LoRA) in llama.cpp's GGUF files, as a rewrite of a model's graph.
//!
//! Where an adapter has matrices A and B for weights W, `W x` becomes `W x + scale * B A x`. The weights
//! themselves stay as they are, so nothing is quantized again.

use std::collections::HashMap;

use whipcrack_core::Error;
use whipcrack_core::formats::{F16, F32, NVFP4};
use whipcrack_core::gguf::Gguf;
use whipcrack_core::graph::{Builder, Graph, IndexedLinear, NodeId, Op, Value};
use whipcrack_core::packing::UNIT;
use whipcrack_core::tensor::{Bytes, Tensor};

const EMBEDDINGS: &str = "token_embd.weight";

/// The changes to a model's weights, by their names.
pub struct Adapter(HashMap<String, Update>);

/// The rank is padded with zeros to whole units, as a matmul's inner dimension must be.
struct Update {
    /// `[.., rank, inputs]`, or for the embeddings `[tokens, rank]`.
    a: Tensor,
    /// `[.., outputs, rank]`.
    b: Tensor,
    scale: f32,
}

impl Adapter {
    /// Copies a file's adapter for `model`. Each of a model's adapters has a `number` of its own.
    pub fn read(file: &Gguf, model: &Gguf, number: usize, scale: f32) -> Result<Self, Error> {
        let text =
            |gguf: &Gguf, key: &str| gguf.metadata.get::<&str>(key).unwrap_or_default().to_owned();
        if text(file, "adapter.type") != "lora" {
            return Err(Error::Invalid("it is not a LoRA adapter".into()));
        }
        let [own, wanted] = [file, model].map(|gguf| text(gguf, "general.architecture"));
        if own != wanted {
            return Err(Error::Invalid(format!("it is for {own:?}, and the model is {wanted:?}")));
        }
        if file.metadata.iter().any(|(key, _)| key == "adapter.alora.invocation_tokens") {
            return Err(Error::Unsupported(
                "an adapter that tokens activate is not supported".into(),
            ));
        }
        file.require_supported()?;
        let alpha = file.metadata.optional::<f32>("adapter.lora.alpha")?.filter(|&it| it != 0.0);
        let mut updates = HashMap::new();
        for tensor in file.tensors() {
            let Some((name, part @ ("a" | "b"))) = tensor.name.rsplit_once(".lora_") else {
                // Converters add the norms, which llama.cpp ignores too.
                if tensor.name.ends_with("_norm.weight") {
                    continue;
                }
                return Err(Error::Malformed(format!("{} is no part of an adapter", tensor.name)));
            };
            let [Some(a), Some(b)] =
                ["a", "b"].map(|part| file.tensor(&format!("{name}.lora_{part}")))
            else {
                return Err(Error::Malformed(format!("{} lacks its other half", tensor.name)));
            };
            if part == "a" {
                let scale = alpha.map_or(scale, |alpha| scale * alpha / b.width() as f32);
                updates.insert(name.into(), Update::new(model, name, [a, b], number, scale)?);
            }
        }
        Ok(Self(updates))
    }

    /// The graph of the adapted model.
    pub fn apply(&self, graph: &Graph) -> Result<Graph, Error> {
        let g = &Builder::default();
        let of_node = |id: NodeId| Value { builder: g, id };
        let update = |weights: NodeId| {
            let Some(Op::Constant(tensor)) = of_node(weights).op() else { return None };
            let (name, rows) = tensor.origin();
            Some((self.0.get(name)?, name == EMBEDDINGS, rows))
        };
        let adapted = g.rewrite(graph, |_, op| {
            let (Update { a, b, scale }, is_table, rows) = update(match op {
                Op::Linear([_, weights]) | Op::Gather([weights, _]) => *weights,
                Op::IndexedLinear(linear) => linear.weights,
                _ => return None,
            })?;
            // As in the model that was trained, a tied head is not adapted with the embeddings.
            if is_table != matches!(op, Op::Gather(_)) {
                return None;
            }
            let (base, a) = (g.push(op.clone()), g.constant(a));
            let change = match op {
                Op::IndexedLinear(linear) => {
                    let x = of_node(linear.x).indexed_linear(a, of_node(linear.ids), 0..b.width());
                    let (x, weights) = ((x * *scale).id, g.constant(b).id);
                    g.push(Op::IndexedLinear(IndexedLinear { x, weights, ..linear.clone() }))
                }
                Op::Gather([_, ids]) => (a.gather(of_node(*ids)) * *scale).linear(g.constant(b)),
                _ => {
                    (of_node(op.inputs()[0]).linear(a) * *scale).linear(g.constant(&b.shard(rows)))
                }
            };
            Some(base + change)
        });
        Ok(adapted?)
    }
}

impl Update {
    fn new(
        model: &Gguf,
        name: &str,
        [a, b]: [&Tensor; 2],
        number: usize,
        mut scale: f32,
    ) -> Result<Self, Error> {
        let rank = b.width();
        let suits = |weights: &&Tensor| match weights.shape[..] {
            [tokens, width] if name == EMBEDDINGS => {
                a.shape == [tokens, rank] && b.shape == [width, rank]
            }
            [ref experts @ .., outputs, inputs] => {
                a.shape == [experts, &[rank, inputs]].concat()
                    && b.shape == [experts, &[outputs, rank]].concat()
            }
            _ => false,
        };
        let Some(weights) = model.tensor(name).filter(suits) else {
            return Err(Error::Invalid(format!(
                "{a:?} and {b:?} suit none of the model's weights; use the model that it was trained on"
            )));
        };
        if name != EMBEDDINGS && name.ends_with(EMBEDDINGS) {
            return Err(Error::Unsupported(format!("{name} cannot be adapted")));
        }
        // The graph multiplies the sum by this, which is meant for the weights alone.
        let own =
            model.tensor(&name.replace(".weight", ".scale")).filter(|_| weights.format == &NVFP4);
        match own.map(Tensor::to_f32).as_deref() {
            Some([own]) => scale /= own,
            Some(_) => return Err(Error::Unsupported("experts in NVFP4 cannot be adapted".into())),
            None => {}
        }
        if !scale.is_finite() {
            return Err(Error::Invalid(format!("its scale for {name} is {scale}")));
        }
        let last = b.shape.len() - 1;
        let a = padded(a, if name == EMBEDDINGS { last } else { last - 1 }, number);
        Ok(Self { a, b: padded(b, last, number), scale })
    }
}

/// A copy in floats, under a name of its own, with zeros that make an axis whole units long.
fn padded(tensor: &Tensor, axis: usize, number: usize) -> Tensor {
    let mut shape = tensor.shape.clone();
    shape[axis] = shape[axis].next_multiple_of(UNIT);
    let [run, longer] = [&tensor.shape, &shape].map(|shape| shape[axis..].iter().product());
    let mut values = vec![0.0; shape.iter().product()];
    for (to, from) in values.chunks_mut(longer).zip(tensor.to_f32().chunks(run)) {
        to[..run].copy_from_slice(from);
    }
    let format = if tensor.format == &F16 { &F16 } else { &F32 };
    let mut data = vec![0; format.size_of(values.len())];
    format.encode(&values, &mut data);
    Tensor { name: format!("{}.{number}", tensor.name), format, shape, data: Bytes::new(data) }
}
