//! The networks of a diffusion model, one to a file. Their sizes follow from their tensors' shapes,
//! since the single files that people have state nothing else.

pub mod autoencoder;
pub mod z_image;

use whipcrack_core::Error;
use whipcrack_core::gguf::Gguf;
use whipcrack_core::graph::{Builder, Value};
use whipcrack_core::tensor::Tensor;

/// A network's tensors, as the constants of a graph.
#[derive(Clone, Copy)]
struct Network<'g> {
    g: &'g Builder,
    file: &'g Gguf,
}

impl<'g> Network<'g> {
    /// A vector of this length, which a file may hold as a row.
    fn vector(self, name: &str, len: usize) -> Result<Value<'g>, Error> {
        let tensor = tensor(self.file, name)?;
        self.g.check()?;
        if (tensor.rows(), tensor.width()) != (1, len) {
            return Err(Error::Malformed(format!("{tensor:?} should have {len} values")));
        }
        Ok(self.g.constant(&Tensor { shape: vec![len], ..tensor.clone() }))
    }

    /// `x` times a module's weights, with its bias if it has one.
    fn linear(self, name: &str, x: Value<'g>) -> Result<Value<'g>, Error> {
        self.biased(name, x.linear(self.g.constant(tensor(self.file, &format!("{name}.weight"))?)))
    }

    fn biased(self, name: &str, x: Value<'g>) -> Result<Value<'g>, Error> {
        let bias = format!("{name}.bias");
        Ok(if self.file.tensor(&bias).is_some() { x + self.vector(&bias, x.width())? } else { x })
    }
}

fn tensor<'a>(file: &'a Gguf, name: &str) -> Result<&'a Tensor, Error> {
    file.tensor(name).ok_or_else(|| Error::Malformed(format!("{name} is missing")))
}

/// How the names begin of the modules that are numbered under `list`.
fn numbered(file: &Gguf, list: &str) -> Vec<String> {
    let is_there = |start: &String| file.tensors().iter().any(|it| it.name.starts_with(start));
    (0..).map(|n| format!("{list}.{n}.")).take_while(is_there).collect()
}
