//! A projector on a device.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use bytemuck::{cast_slice, cast_slice_mut};
use whipcrack_core::backend::{Backend, Capabilities, Executor};
use whipcrack_core::graph::Counts;
use whipcrack_core::packing::UNIT;
use whipcrack_core::plan::{Memory, Plan};
use whipcrack_core::transfer::Span;
use whipcrack_models::vision::{Vision, state};
use whipcrack_planner::{Placement, Planner};

use super::{Picture, Projector};
use crate::{Error, Role};

/// The host keeps so many bytes of the latest images' rows. Prefill may start again inside an image,
/// as a recurrent model's does from its last checkpoint.
const KEPT_BYTES: usize = 256 << 20;

/// An encoder that is not loaded yet.
#[derive(Clone)]
pub(crate) struct EncoderPlan {
    pub projector: Projector,
    backend: Arc<dyn Backend>,
    plans: [Arc<Plan>; 1],
}

impl EncoderPlan {
    pub fn new(
        projector: &Projector,
        (backend, capabilities): (Arc<dyn Backend>, &Capabilities),
        disabled: &[String],
    ) -> Result<Self, Error> {
        let (graph, most) = (projector.vision.graph(&projector.gguf)?, projector.vision.tokens[1]);
        let plan = Planner::new(capabilities.clone(), disabled).plan(
            graph,
            Role::Prompt,
            Counts::all(most),
        )?;
        Ok(Self { projector: projector.clone(), backend, plans: [plan] })
    }

    /// The same with its weights in host memory, if the device can read them there.
    pub fn streamed(&self) -> Result<Option<Self>, Error> {
        if !self.backend.can_pin() {
            return Ok(None);
        }
        let plan = Placement::streamed(&self.plans[0])?;
        Ok(Some(Self { plans: [plan], ..self.clone() }))
    }

    /// The bytes that it takes of the device, and those that it pins.
    pub fn bytes(&self) -> (usize, usize) {
        (self.backend.footprint(&self.plans), Memory::of(&self.plans).pinned())
    }

    pub fn plan(&self) -> &Arc<Plan> {
        &self.plans[0]
    }

    pub fn load(&self) -> Result<Encoder, Error> {
        let (executor, vision) =
            (self.backend.load(&self.plans, &|_| ())?, self.projector.vision.clone());
        Ok(Encoder { executor, vision, kept: VecDeque::new(), runs: 0 })
    }
}

pub(crate) struct Encoder {
    executor: Box<dyn Executor>,
    vision: Vision,
    /// By picture, the least recently used first.
    kept: VecDeque<(u32, Vec<f32>)>,
    /// How many images it has encoded.
    pub runs: u64,
}

impl Encoder {
    /// The language model's row for each of a picture's tokens.
    pub fn rows(&mut self, picture: &Picture) -> Result<&[f32], Error> {
        let known = self.kept.iter().position(|(id, _)| *id == picture.id);
        let entry = match known.and_then(|index| self.kept.remove(index)) {
            Some(entry) => entry,
            None => (picture.id, self.encode(picture)?),
        };
        while self.kept.iter().map(|(_, rows)| size_of_val(&rows[..])).sum::<usize>() > KEPT_BYTES {
            self.kept.pop_front();
        }
        Ok(&self.kept.push_back_mut(entry).1)
    }

    fn encode(&mut self, picture: &Picture) -> Result<Vec<f32>, Error> {
        let Vision { patch, merge, colours: [mean, deviation], output_width, .. } = self.vision;
        let (grid, width) =
            (picture.grid.map(|side| side * merge), (3 * patch * patch).next_multiple_of(UNIT));
        let (mut pixels, mut places) = (Vec::new(), [Vec::new(), Vec::new()]);
        for (token, own) in
            (0..picture.len()).flat_map(|token| (0..merge * merge).map(move |own| (token, own)))
        {
            let (column, row) = (token % picture.grid[0], token / picture.grid[0]);
            let (x, y) = (column * merge + own % merge, row * merge + own / merge);
            places.iter_mut().zip([x, y]).for_each(|(places, place)| places.push(place as u32));
            for (colour, line) in
                (0..3).flat_map(|colour| (0..patch).map(move |line| (colour, line)))
            {
                let first = 3 * ((y * patch + line) * grid[0] + x) * patch + colour;
                let levels = picture.pixels[first..].iter().step_by(3).take(patch);
                pixels.extend(
                    levels.map(|&level| {
                        (f32::from(level) / 255.0 - mean[colour]) / deviation[colour]
                    }),
                );
            }
            pixels.resize(pixels.len().next_multiple_of(width), 0.0);
        }

        let (executor, start) = (&mut self.executor, Instant::now());
        executor.write_all(vec![Span {
            state: state::PIXELS,
            offset: 0,
            words: cast_slice(&pixels),
        }])?;
        state::PLACES
            .iter()
            .zip(&places)
            .try_for_each(|(name, words)| executor.write(name, 0, words))?;
        executor.write(state::GRID, 0, &grid.map(|side| side as u32))?;
        executor.submit(0, Counts::all(picture.len()))?;
        executor.wait()?;
        let mut rows = vec![0.0_f32; picture.len() * output_width];
        let words = cast_slice_mut(&mut rows);
        executor.read_all(vec![Span { state: state::OUTPUT, offset: 0, words }])?;
        tracing::debug!("the vision encoder took {:.1?}", start.elapsed());
        self.runs += 1;
        if rows.iter().all(|x| x.is_finite()) { Ok(rows) } else { Err(Error::NotFinite) }
    }
}
