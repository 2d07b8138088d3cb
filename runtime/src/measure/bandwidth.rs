//! How fast a device reads its memory, which bounds the speed of decoding.

use whipcrack_core::backend::{Backend, Kind};
use whipcrack_core::formats::Q8_0;
use whipcrack_core::graph::{Builder, Counts, Dim, Element, Graph, Reduction, Shape};
use whipcrack_core::plan::{MAX_WORKGROUPS, Memory, Role};
use whipcrack_core::tensor::{Bytes, Tensor};
use whipcrack_planner::Planner;

use super::timing::runs_per_second;
use crate::{Error, Options, devices};

/// Far more than any cache holds.
const BYTES: usize = 1 << 30;
const WIDTH: usize = 4096;

/// Bytes a second. A GPU runs two ordinary graphs that do little but read, and the faster counts.
pub fn bandwidth(options: &Options) -> Result<f64, Error> {
    let backend = devices::open(options)?;
    let device = backend.device();
    if matches!(device.kind, Kind::Processor | Kind::Software) {
        return Ok(devices::read_bandwidth(options.threads));
    }
    let room = device.memory.map_or(BYTES, |memory| memory / 4);
    let bytes = BYTES.min(room).min(backend.capabilities().buffer_bytes / 2);
    Ok(rate(&*backend, row_sums(bytes)?)?.max(rate(&*backend, matvec(bytes)?)?))
}

fn row_sums(bytes: usize) -> Result<Graph, Error> {
    let (g, rows) = (Builder::default(), MAX_WORKGROUPS.min(bytes / (4 * WIDTH)));
    let sums = g.state("x", Element::F32, Shape::fixed(&[rows, WIDTH])).reduce(Reduction::Sum);
    g.state("y", Element::F32, sums.shape()).assign(sums);
    Ok(g.finish(None)?)
}

fn matvec(bytes: usize) -> Result<Graph, Error> {
    let (g, row) = (Builder::default(), Q8_0.size_of(4 * WIDTH));
    let (shape, data) = (vec![bytes / row, 4 * WIDTH], Bytes::new(vec![0; bytes / row * row]));
    let weights = g.constant(&Tensor { name: "w".into(), format: &Q8_0, shape, data });
    let y = g.state("x", Element::F32, Shape::new(Dim::TOKENS, &[4 * WIDTH])).linear(weights);
    g.state("y", Element::F32, y.shape()).assign(y);
    Ok(g.finish(None)?)
}

/// Bytes a second, for a graph that goes through its memory once.
fn rate(backend: &dyn Backend, graph: Graph) -> Result<f64, Error> {
    let (planner, counts) = (Planner::new(backend.capabilities().clone(), &[]), Counts::all(1));
    let plans = [planner.plan(graph, Role::Decode, counts)?];
    let (mut executor, bytes) =
        (backend.load(&plans, &|_| ())?, Memory::of(&plans).bytes(|_| true));
    Ok(bytes as f64 * runs_per_second(&mut *executor, counts)?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::BackendChoice;

    /// Runs on every kind of device, though `bandwidth` spares the processor.
    #[test]
    fn both_graphs_run_over_the_bytes_asked_for() {
        for backend in devices::present().into_iter().filter(|&b| b != BackendChoice::Reference) {
            let backend = devices::open(&Options { backend, ..Options::default() }).unwrap();
            for graph in [row_sums, matvec].map(|graph| graph(8 << 20).unwrap()) {
                let planner = Planner::new(backend.capabilities().clone(), &[]);
                let plans = [planner.plan(graph.clone(), Role::Decode, Counts::all(1)).unwrap()];
                assert_eq!((Memory::of(&plans).bytes(|_| true) as f32 / 1048576.0).round(), 8.0);
                assert!(plans[0].steps.len() <= 2 && rate(&*backend, graph).unwrap().is_normal());
            }
        }
    }
}
