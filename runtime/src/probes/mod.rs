//! Probes: small graphs whose results on a backend are compared with the reference's. A device's
//! self-test runs a few, and conformance many.

mod attention;
mod delta;
mod distance;
mod harness;

use std::sync::Arc;

pub use attention::Setup as AttentionSetup;
pub use delta::Setup as DeltaSetup;
pub use distance::{divergence, mean_divergence, relative_error};
pub use harness::{Batch, Harness, Outputs};
use whipcrack_backend_cpu::Reference;
use whipcrack_core::backend::Backend;
use whipcrack_core::expr::Prim;
use whipcrack_core::formats::{F16, F32, Format, MXFP4, Q4_K, Q5_0, Q6_K};
use whipcrack_core::graph::{Dim, Element};
use whipcrack_core::plan::Plan;

use crate::{Error, Role};

/// For results that only the order of sums and a device's special functions can change.
pub const F32_ERROR: f64 = 1e-5;
/// For results that pass through f16.
pub const F16_ERROR: f64 = 2e-3;
/// For results that pass through int8 activations, each quantization of which costs about 0.005.
pub const INT8_ERROR: f64 = 0.012;

/// A graph with its inputs, and the error that its outputs may have.
pub struct Probe {
    /// As `group/name`, with the batch.
    pub name: String,
    /// The largest [`relative_error`] of an output that passes.
    pub limit: f64,
    batch: Batch,
    build: Box<dyn Fn(&Harness) + Send + Sync>,
}

impl Probe {
    /// The probe whose graph `build` writes.
    pub fn new(
        name: &str,
        batch: Batch,
        limit: f64,
        build: impl Fn(&Harness) + Send + Sync + 'static,
    ) -> Self {
        let role = if batch.role == Role::Prompt { "prompt" } else { "decode" };
        let name = format!("{name}, {role} of {}", batch.rows);
        Self { name, limit, batch, build: Box::new(build) }
    }

    /// Its outputs on a backend, with some passes left out.
    pub fn run(&self, backend: &dyn Backend, disabled: &[String]) -> Result<Outputs, Error> {
        self.harness().run(backend, disabled)
    }

    /// What it would run there.
    pub fn plan(&self, backend: &dyn Backend) -> Result<Arc<Plan>, Error> {
        self.harness().plan(backend, &[])
    }

    fn harness(&self) -> Harness {
        let harness = Harness::new(self.batch);
        (self.build)(&harness);
        harness
    }

    pub(crate) fn passes(&self, backend: &dyn Backend) -> Result<bool, Error> {
        let (expected, actual) = (self.run(&Reference::new(), &[])?, self.run(backend, &[])?);
        Ok(expected.iter().zip(&actual).all(|(a, b)| relative_error(a, b) <= self.limit))
    }
}

/// Between them, these reach the skeletons of both roles and the hooks around them.
pub fn essential() -> Vec<Probe> {
    let matmuls = [Batch::decode(1), Batch::decode(11), Batch::prompt(150)].map(|batch| {
        let glu = |b: &Harness| feed_forward(b, &Q4_K, &Q6_K);
        [
            Probe::new("matmul/17 columns", batch, INT8_ERROR, narrow),
            Probe::new("fusion/glu and residual", batch, 1.5 * INT8_ERROR, glu),
        ]
    });
    let attention = [Batch::decode(1), Batch::decode(3), Batch::prompt(37)]
        .map(|batch| AttentionSetup::new(3, 3, 80, 70, 1.0).probe(batch));
    let experts = [Batch::decode(1), Batch::decode(5), Batch::prompt(70)].map(|batch| {
        Probe::new("experts/a router and its mixture", batch, 1.5 * INT8_ERROR, mixture)
    });
    let delta = DeltaSetup::new(1, 3, 32);
    let sampling = Probe::new("sampling/selections", Batch::decode(3), 0.0, selections);
    let patches = Probe::new("matmul/gathered patches", Batch::prompt(150), F16_ERROR, convolution);
    let others = [delta.decode(1), delta.scan(200), sampling, patches];
    let offloaded = [Batch::decode(3), Batch::prompt(150)]
        .map(|batch| Probe::new("experts/in host memory", batch, 1.5 * INT8_ERROR, offloaded));
    let resident = matmuls.into_iter().flatten().chain(attention).chain(experts).chain(others);
    resident.chain(offloaded).collect()
}

/// A matmul whose input is the neighbours of each pixel.
fn convolution(b: &Harness) {
    let (pixels, taps, channels) = (b.batch.rows, 9, 64);
    let image = harness::exact(&mut b.rng(), Element::F16, pixels * channels);
    let image = b.cache(Element::F16, [pixels, 1, channels], &image);
    let places = b.ids(|row| 7 * row).reshape_rows(&[1]) + b.g.iota(Dim::Fixed(taps));
    let patches = image.gather(places.zip(Prim::Rem, pixels)).reshape_rows(&[taps * channels]);
    b.output(patches.linear(b.weights(&F16, &[40, taps * channels])));
}

/// In decoding, some of the chosen experts miss the cache. A prompt's are all staged, beside the
/// matmul before them.
fn offloaded(b: &Harness) {
    b.offload(8);
    let ids = b.input(&[24]).top_k(2);
    let hidden = b.input(&[256]).linear(b.weights(&Q4_K, &[256, 256]));
    b.output(hidden.indexed_linear(b.weights(&Q4_K, &[24, 64, 256]), ids, 0..64));
}

/// What the sampler picks with.
fn selections(b: &Harness) {
    let (scores, ranks) = (b.input(&[20_011]), b.ids(|row| 700 * row + 1).reshape_rows(&[1]));
    b.output(scores.argmax());
    b.output(scores.cutoff(1_u32, ranks));
    b.output(b.input(&[5000]).largest(60));
}

/// The scores are an input of their own, so that no rounding can change the choice.
fn mixture(b: &Harness) {
    let (x, scores) = (b.input(&[256]), b.input(&[12]));
    let ids = scores.top_k(4);
    let weights = scores.take_along(ids).softmax().reshape_rows(&[4, 1]);
    let (normed, both) = (x.rms_norm(1e-6), b.weights(&Q4_K, &[12, 2 * 96, 256]));
    let gate = normed.indexed_linear(both, ids, 0..96) + b.weights(&F32, &[12, 96]).gather(ids);
    let hidden = gate.silu() * normed.indexed_linear(both, ids, 96..192) * weights;
    b.output(x * 0.125 + hidden.summed_linear(b.weights(&MXFP4, &[12, 256, 96]), ids));
}

/// A matmul with fewer columns than any tile.
pub fn narrow(b: &Harness) {
    b.output(b.input(&[256]).linear(b.weights(&Q4_K, &[17, 256])));
}

/// A SwiGLU block with its norm and its residual.
pub fn feed_forward(b: &Harness, gate: &'static Format, up: &'static Format) {
    let x = b.input(&[256]);
    let normed = x.rms_norm(1e-6);
    let gated = normed.linear(b.weights(gate, &[160, 256])).silu()
        * normed.linear(b.weights(up, &[160, 256]));
    b.output(x * 0.125 + gated.linear(b.weights(&Q5_0, &[256, 160])));
}
