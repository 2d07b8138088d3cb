//! Several GPUs as one backend. Each takes consecutive layers, and plans its part of every graph for
//! itself, so they may be of any makes. They take turns, and the host carries values between them.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use rayon::prelude::*;
use whipcrack_core::backend::{Backend, Capabilities, Device, Error, Executor, Filled};
use whipcrack_core::graph::Counts;
use whipcrack_core::plan::{Allocation, Buffer, Home, Memory, Plan};
use whipcrack_core::transfer::Span;
use whipcrack_models::forward::state::layer_of;
use whipcrack_planner::{Partition, Planner, cut_points};

/// The backend. Like the reference, it reads only the graphs of the plans that it is given.
pub struct Split {
    /// Each GPU with its share of the weights.
    parts: Vec<(Arc<dyn Backend>, f64)>,
    disabled: Vec<String>,
    device: Device,
    capabilities: Capabilities,
}

/// One device's part of one plan, and the state that it leaves for the others.
type Stage = (Arc<Plan>, Vec<Buffer>);

impl Split {
    /// Of two or more devices, with the planner's passes that are to be left out.
    pub fn new(parts: Vec<(Arc<dyn Backend>, f64)>, disabled: &[String]) -> Self {
        let devices = || parts.iter().map(|(backend, _)| backend.device());
        let joined = |text: fn(&Device) -> String| Vec::from_iter(devices().map(text)).join(" + ");
        let device = Device {
            backend: "split",
            index: 0,
            name: joined(|device| device.name.clone()),
            uuid: None,
            driver: joined(|device| device.driver.clone()),
            kind: devices().map(|device| device.kind).min().expect("there are devices"),
            memory: devices().map(|device| device.memory).sum(),
            path: joined(|device| format!("{} {}, {}", device.backend, device.index, device.path)),
        };
        let all = parts.iter().map(|(backend, _)| backend.capabilities());
        let least =
            all.min_by_key(|capabilities| capabilities.buffer_bytes).expect("there are devices");
        let capabilities = Capabilities { schedules: 1, ..least.clone() };
        Self { parts, disabled: disabled.to_vec(), device, capabilities }
    }

    /// The first layer of each device but the first: as near to the shares as the graphs allow.
    fn first_layers(
        &self,
        plans: &[Arc<Plan>],
        partitions: &[Partition],
    ) -> Result<Vec<usize>, Error> {
        // The bytes of each layer's weights and state. Of the others, the head comes last.
        let (mut layers, mut ends) = (BTreeMap::new(), [0, 0]);
        for (allocation, (bytes, _)) in Memory::of(plans).0 {
            let (Allocation::Packed(name, _) | Allocation::State(name)) = &allocation else {
                continue;
            };
            let end = usize::from(!matches!(allocation, Allocation::Packed(_, 1)));
            *layer_of(name).map_or(&mut ends[end], |layer| layers.entry(layer).or_insert(0)) +=
                bytes;
        }
        let before = |layer: usize| ends[0] + layers.range(..layer).map(|it| it.1).sum::<usize>();
        let count = layers.keys().last().map_or(0, |last| last + 1);
        let (total, shares) =
            (before(count) + ends[1], self.parts.iter().map(|it| it.1).sum::<f64>());

        let (points, mut firsts, mut share) = (cut_points(partitions, count), Vec::new(), 0.0);
        let mut free = &points[..];
        for (n, (_, own)) in self.parts[..self.parts.len() - 1].iter().enumerate() {
            share += own / shares;
            let spare = free.len().saturating_sub(self.parts.len() - 2 - n);
            let miss = |&at: &usize| before(free[at]).abs_diff((share * total as f64) as usize);
            let at = (0..spare).min_by_key(miss).ok_or_else(|| {
                Error::Unavailable(format!(
                    "too many devices for this model: the most that its layers go over is {}",
                    points.len() + 1
                ))
            })?;
            firsts.push(free[at]);
            free = &free[at + 1..];
        }
        Ok(firsts)
    }

    /// For each device, its first layer and its stage of each plan.
    fn stages(&self, plans: &[Arc<Plan>]) -> Result<Vec<(usize, Vec<Stage>)>, Error> {
        let partitions =
            Vec::from_iter(plans.iter().map(|plan| Partition::new(&plan.graph, layer_of)));
        let firsts = self.first_layers(plans, &partitions)?;
        let broken = |error: &dyn std::error::Error| Error::Unavailable(error.to_string());
        let stages_of = |(plan, partition): (&Arc<Plan>, &Partition)| {
            let stages = partition.stages(&firsts).map_err(|error| broken(&error))?;
            let planned = stages.into_iter().zip(&self.parts).map(|(stage, (backend, _))| {
                let planner = Planner::new(backend.capabilities().clone(), &self.disabled);
                let own = planner.plan(stage.graph, plan.role, plan.capacity).map_err(|it| broken(&it))?;
                let is_left = |buffer: &&Buffer| matches!(&buffer.home, Home::State(name) if stage.writes.contains(name));
                let left = own.buffers.iter().filter(is_left).cloned().collect();
                Ok((own, left))
            });
            planned.collect::<Result<Vec<Stage>, Error>>()
        };
        let by_plan =
            plans.par_iter().zip(&partitions).map(stages_of).collect::<Result<Vec<_>, _>>()?;
        let of_device =
            |(n, first): (usize, usize)| (first, by_plan.iter().map(|it| it[n].clone()).collect());
        Ok([0].into_iter().chain(firsts).enumerate().map(of_device).collect())
    }

    /// Each device's first layer and the bytes that it takes.
    fn sizes(&self, plans: &[Arc<Plan>]) -> Vec<(&Device, usize, usize)> {
        let stages = self.stages(plans).unwrap_or_default().into_iter().zip(&self.parts);
        stages
            .map(|((first, own), (it, _))| (it.device(), first, it.footprint(&plans_of(&own))))
            .collect()
    }
}

fn plans_of(stages: &[Stage]) -> Vec<Arc<Plan>> {
    stages.iter().map(|(plan, _)| plan.clone()).collect()
}

impl Backend for Split {
    fn device(&self) -> &Device {
        &self.device
    }

    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    /// If one device is overfull, the room that others have left is of no use.
    fn footprint(&self, plans: &[Arc<Plan>]) -> usize {
        let sizes = self.sizes(plans);
        let is_overfull =
            sizes.iter().any(|&(device, _, bytes)| device.memory.is_some_and(|it| bytes > it));
        let unusable = |device: &Device| device.memory.filter(|_| is_overfull).unwrap_or(0);
        sizes.into_iter().map(|(device, _, bytes)| bytes.max(unusable(device))).sum()
    }

    fn placement(&self, plans: &[Arc<Plan>]) -> Vec<String> {
        let line = |(Device { backend, index, .. }, first, bytes): (&Device, usize, usize)| {
            format!("from layer {first} on: {} MiB on {backend} {index}", bytes >> 20)
        };
        self.sizes(plans).into_iter().map(line).collect()
    }

    fn load(&self, plans: &[Arc<Plan>], filled: &Filled) -> Result<Box<dyn Executor>, Error> {
        let mut parts = Vec::new();
        for ((_, stages), (backend, _)) in self.stages(plans)?.into_iter().zip(&self.parts) {
            let plans = plans_of(&stages);
            let state = |(allocation, (bytes, _))| match allocation {
                Allocation::State(name) => Some((name, bytes)),
                _ => None,
            };
            let states = Memory::of(&plans).0.into_iter().filter_map(state).collect();
            parts.push(Part { executor: backend.load(&plans, filled)?, stages, states });
        }
        Ok(Box::new(Relay { parts, results: VecDeque::new() }))
    }
}

/// A run is over when [`submit`](Executor::submit) returns.
struct Relay {
    parts: Vec<Part>,
    results: VecDeque<Vec<u32>>,
}

struct Part {
    executor: Box<dyn Executor>,
    stages: Vec<Stage>,
    /// The bytes of each that it has.
    states: BTreeMap<String, usize>,
}

impl Part {
    /// Its copy of a state may be for a smaller batch than another device's.
    fn write(&mut self, state: &str, offset: usize, words: &[u32]) -> Result<(), Error> {
        let room = self.states.get(state).map_or(0, |bytes| (bytes / 4).saturating_sub(offset));
        match &words[..words.len().min(room)] {
            [] => Ok(()),
            words => self.executor.write(state, offset, words),
        }
    }
}

impl Relay {
    /// Calls `each` for every device, with the spans of the states that it has.
    fn distribute<'a, Words>(
        &mut self,
        mut spans: Vec<Span<'a, Words>>,
        each: impl Fn(&mut dyn Executor, Vec<Span<'a, Words>>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        for Part { executor, states, .. } in self.parts.iter_mut().rev() {
            let own = spans.extract_if(.., |span| states.contains_key(span.state)).collect();
            each(&mut **executor, own)?;
        }
        spans.first().map_or(Ok(()), |span| Err(Error::UnknownState(span.state.into())))
    }
}

impl Executor for Relay {
    fn write(&mut self, state: &str, offset: usize, words: &[u32]) -> Result<(), Error> {
        self.parts.iter_mut().try_for_each(|part| part.write(state, offset, words))
    }

    fn read(&mut self, state: &str, offset: usize, words: &mut [u32]) -> Result<(), Error> {
        self.read_all(vec![Span { state, offset, words }])
    }

    fn write_all(&mut self, spans: Vec<Span<&[u32]>>) -> Result<(), Error> {
        self.distribute(spans, |executor, spans| executor.write_all(spans))
    }

    fn read_all(&mut self, spans: Vec<Span<&mut [u32]>>) -> Result<(), Error> {
        self.distribute(spans, |executor, spans| executor.read_all(spans))
    }

    fn submit(&mut self, plan: usize, counts: Counts) -> Result<(), Error> {
        let mut result = Vec::new();
        for n in 0..self.parts.len() {
            let (earlier, rest) = self.parts.split_at_mut(n);
            let (Part { executor, stages, .. }, later) =
                rest.split_first_mut().expect("it has a part");
            executor.submit(plan, counts)?;
            result.extend(executor.wait()?);
            for buffer in &stages[plan].1 {
                let Home::State(name) = &buffer.home else { continue };
                let others = earlier.iter_mut().chain(&mut *later);
                let mut others = others.filter(|part| part.states.contains_key(name)).peekable();
                if others.peek().is_some() {
                    let mut words = vec![0; buffer.bytes(counts) / size_of::<u32>()];
                    executor.read(name, 0, &mut words)?;
                    others.try_for_each(|part| part.write(name, 0, &words))?;
                }
            }
        }
        self.results.push_back(result);
        Ok(())
    }

    fn wait(&mut self) -> Result<Vec<u32>, Error> {
        Ok(self.results.pop_front().expect("a run was submitted"))
    }

    fn profile(&mut self, _: usize, _: Counts) -> Result<Vec<Duration>, Error> {
        Ok(Vec::new())
    }
}
