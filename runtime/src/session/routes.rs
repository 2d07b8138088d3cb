//! Reading and overruling the routers' choices, so that two backends can be compared on the same
//! experts. It needs [`Options::trace_routes`](crate::Options::trace_routes).

use whipcrack_core::plan::{Home, Role};
use whipcrack_models::forward::state;

use super::Session;
use crate::Error;

/// What one layer's router made of the first positions.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Routes {
    /// Such as `blk.3`.
    pub layer: String,
    /// For each position, every expert's score.
    pub scores: Vec<Vec<f32>>,
    /// For each position, the experts that it picked, from the highest score down.
    pub picks: Vec<Vec<u32>>,
}

impl Session {
    /// Each router's own choices for the latest tokens to have run at the first `positions`.
    #[doc(hidden)]
    pub fn routes(&mut self, positions: usize) -> Result<Vec<Routes>, Error> {
        let plan = self.blueprint.plans[self.blueprint.plan_for(Role::Decode, 1)].clone();
        let [scores, picks] = [0, 1].map(|n| {
            plan.buffers.iter().filter_map(move |buffer| {
                let Home::State(name) = &buffer.home else { return None };
                let (layer, what) = name.rsplit_once('.')?;
                (what == state::ROUTE[n]).then_some((layer, name, buffer.width))
            })
        });
        let mut rows = |name: &str, width: usize| -> Result<Vec<Vec<u32>>, Error> {
            Ok(self.read(name, positions * width)?.chunks(width).map(Vec::from).collect())
        };
        let layers = scores.zip(picks).map(|((layer, scores, count), (_, picks, used))| {
            let scores = rows(scores, count)?.into_iter().map(bytemuck::cast_vec).collect();
            Ok(Routes { layer: layer.into(), scores, picks: rows(picks, used)? })
        });
        layers.collect()
    }

    /// Has the layers use these picks from now on, whatever their routers choose.
    #[doc(hidden)]
    pub fn impose_routes(&mut self, routes: &[Routes]) -> Result<(), Error> {
        for Routes { layer, picks, .. } in routes {
            let words = Vec::from_iter(picks.iter().flatten().map(|pick| pick.saturating_add(1)));
            self.executor.write(&format!("{layer}.{}", state::ROUTE[2]), 0, &words)?;
        }
        Ok(())
    }
}
