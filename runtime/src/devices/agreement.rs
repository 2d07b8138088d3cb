//! The self-test of the host's share: that its sums are a driver's own, to the bit.

use std::sync::Arc;

use whipcrack_backend_cpu::HostShare;
use whipcrack_core::backend::{Backend, Device};
use whipcrack_core::cache::Cache;
use whipcrack_core::formats::Format;
use whipcrack_core::graph::{Builder, Counts, Dim, Element, Shape};
use whipcrack_core::plan::Role;
use whipcrack_models::random::{noise, random_tensor};
use whipcrack_planner::{Placement, Planner};

use super::shared::{HostOptions, load};
use crate::Error;

/// The matrix of the test. Every partial sum has several units, and some have one fewer.
const SHAPE: [usize; 2] = [128, 4864];
const ROWS: usize = 2;
/// Small enough that some of the scales in f16 are subnormal.
const DEVIATION: f32 = 0.004;

/// Whether the host may share in weights of this format, by a run or by what the cache remembers.
pub fn host_agrees(backend: &Arc<dyn Backend>, format: &'static Format) -> bool {
    let Device { name, driver, path, uuid, .. } = backend.device();
    if backend.capabilities().tile_rows != HostShare::TILE_ROWS {
        return false;
    }
    // A device that is only planned for cannot be asked.
    if uuid.is_none() {
        return true;
    }
    let key = [env!("CARGO_PKG_VERSION"), name, driver, path, format.name].map(str::as_bytes);
    let verdict = Cache::named("self-test").get_or_compute(&key, || {
        differing_sums(&**backend, format).map(|count| vec![u8::from(count == 0)])
    });
    verdict.is_ok_and(|verdict| verdict == [1])
}

/// How many sums of a random matvec differ between the device and the host.
pub fn differing_sums(backend: &dyn Backend, format: &'static Format) -> Result<usize, Error> {
    let (g, rng) = (Builder::default(), &mut fastrand::Rng::with_seed(0));
    let weights = g.constant(&random_tensor("weights", format, &SHAPE, DEVIATION, rng));
    let y = g.state("x", Element::F32, Shape::new(Dim::TOKENS, &SHAPE[1..])).linear(weights);
    g.state("y", Element::F32, y.shape()).assign(y);
    let planner = Planner::new(backend.capabilities().clone(), &[]);
    let resident = planner.plan(g.finish(None)?, Role::Decode, Counts::all(ROWS))?;
    let names = || ["weights".into()].into();
    let shared =
        Placement { pinned: names(), caches: Vec::new(), shared: names() }.apply(&resident)?;

    let options = HostOptions { threads: Some(1), share: Some(1.0) };
    let mut executor = load(backend, &[resident, shared], options, &|_| ())?;
    executor.write("x", 0, bytemuck::cast_slice(&noise(rng, ROWS * SHAPE[1], 1.0)))?;
    let mut run = |plan: usize| -> Result<Vec<u32>, Error> {
        let mut y = vec![0; ROWS * SHAPE[0]];
        executor.write("y", 0, &y)?;
        executor.submit(plan, Counts::all(ROWS))?;
        executor.wait()?;
        executor.read("y", 0, &mut y)?;
        Ok(y)
    };
    Ok(run(0)?.into_iter().zip(run(1)?).filter(|(device, host)| device != host).count())
}
