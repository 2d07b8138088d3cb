//! Random graphs, planned with random passes off, against the reference. A graph follows from its
//! seed alone, so a failure repeats.

use fastrand::Rng;
use whipcrack_backend_cpu::Cpu;
use whipcrack_core::expr::{Prim, Type};
use whipcrack_core::formats::{self, F32, Format};
use whipcrack_core::graph::{Dim, Element, Pairing, Reduction, Shape, Value};
use whipcrack_planner::PASSES;
use whipcrack_runtime::probes::{Batch, F32_ERROR, Harness, INT8_ERROR};

use super::Verdict;
use super::case::{Cases, Subject};

const GRAPHS: u64 = 300;
const MOST_OPERATIONS: usize = 14;
const MOST_QUANTIZATIONS: usize = 3;
const WIDTHS: [usize; 4] = [32, 64, 96, 256];

/// Grows a graph of `[rows, width]` values. Each operation keeps them near one in size and
/// magnifies no error much, so that one tolerance suits all graphs.
struct Grower<'g> {
    harness: &'g Harness,
    rng: Rng,
    values: Vec<Value<'g>>,
    /// How many more matmuls may quantize their activations.
    quantizations: usize,
}

impl<'g> Grower<'g> {
    /// Mostly the latest value, which makes chains to fuse, and else any, which shares it.
    fn operand(&mut self) -> Value<'g> {
        let first = if self.rng.u8(..3) > 0 { self.values.len() - 1 } else { 0 };
        self.values[self.rng.usize(first..self.values.len())]
    }

    fn width(&mut self) -> usize {
        WIDTHS[self.rng.usize(..WIDTHS.len())]
    }

    /// Another value of the same shape.
    fn partner(&mut self, x: Value<'g>) -> Value<'g> {
        let alike = self.values.iter().filter(|y| y.id != x.id && y.width() == x.width());
        self.rng
            .choice(Vec::from_iter(alike.copied()))
            .unwrap_or_else(|| self.harness.input(&[x.width()]))
    }

    fn matmul(&mut self, x: Value<'g>, width: usize) -> Value<'g> {
        let mut format: &'static Format = &F32;
        if self.quantizations > 0 {
            self.quantizations -= 1;
            let fitting = formats::ALL.iter().filter(|it| x.width().is_multiple_of(it.block));
            format = self.rng.choice(Vec::from_iter(fitting)).unwrap();
        }
        x.linear(self.harness.weights(format, &[width, x.width()]))
    }

    fn operation(&mut self) -> Value<'g> {
        let (b, x, other) = (self.harness, self.operand(), self.width());
        let (rows, width) = (b.batch.rows, x.width());
        let (heads, vector) = (|| x.reshape_rows(&[width / 32, 32]), || b.weights(&F32, &[width]));
        let shaped = match self.rng.u8(..20) {
            0..4 => return self.matmul(x, other),
            4 => return self.matmul(x, other).silu() * self.matmul(x, other),
            5 if width < 256 => return x.concat(self.partner(x), 1),
            6 if width > 32 => {
                let start = self.rng.usize(..=width - 32);
                return x.slice(1, start..start + 32);
            }
            5..8 => (x + self.partner(x)) * 0.7,
            8 => x + self.partner(x),
            9 => x + vector(),
            10 => x * self.partner(x).map(Prim::Tanh),
            11 => x.rms_norm(1e-5) * vector(),
            12 => heads().rms_norm(1e-5),
            13 => {
                let pairing = if self.rng.bool() { Pairing::Adjacent } else { Pairing::Neox };
                heads().rope(b.input(&[32]), pairing)
            }
            14 => x.gelu(),
            15 => heads().permute(&[0, 2, 1]),
            16 => x.gather(b.ids(|_| self.rng.usize(..rows))),
            17 => {
                let cells = Shape::new(Dim::Fixed(rows + 3), &[width]);
                let table = b.state(Element::F32, cells, vec![0; (rows + 3) * width]);
                let table = table.scatter(b.ids(|row| rows - row), x);
                table.gather(b.ids(|row| 1 + (row + 1) % rows))
            }
            18 => x - x.map(Prim::Tanh).reduce(Reduction::Max),
            _ => {
                b.ids(|row| row % 2).cast(Type::Bool).reshape_rows(&[1]).select(x, self.partner(x))
            }
        };
        shaped.reshape_rows(&[width])
    }
}

fn grow(harness: &Harness, seed: u64, quantizations: usize) {
    let mut grower =
        Grower { harness, rng: Rng::with_seed(seed), values: Vec::new(), quantizations };
    let width = grower.width();
    grower.values.push(harness.input(&[width]));
    for left in (0..grower.rng.usize(2..=MOST_OPERATIONS)).rev() {
        let value = grower.operation();
        grower.values.push(value);
        if left == 0 || grower.rng.u8(..5) == 0 {
            harness.output(value);
        }
    }
}

#[test]
fn any_graph_with_any_passes_agrees_with_the_reference() {
    let mut subject = Subject::new(Cpu::new(Some(1)));
    for seed in 0..GRAPHS {
        let mut rng = Rng::with_seed(!seed);
        let share = [0.0, 0.1, 0.3, 0.7][rng.usize(..4)];
        let off = PASSES.iter().filter(|_| rng.f32() < share);
        subject.disabled = off.map(|pass| pass.name.into()).collect();
        let rows = [1, 1, 3, 9][rng.usize(..4)];
        let batch = if rng.bool() { Batch::prompt(rows) } else { Batch::decode(rows) };
        let (quantizations, limit) = match rng.bool() {
            true => (MOST_QUANTIZATIONS, MOST_QUANTIZATIONS as f64 * INT8_ERROR),
            false => (0, F32_ERROR),
        };
        let verdict =
            batch.case("random", limit, move |b| grow(b, seed, quantizations)).judge(&subject);
        let passed = matches!(verdict, Verdict::Measured(..)) && !verdict.is_failure();
        assert!(passed, "seed {seed} without {:?}: {verdict:?}", subject.disabled);
    }
}
