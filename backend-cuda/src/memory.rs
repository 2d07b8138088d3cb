//! The memory that some plans need between them.

use std::collections::BTreeMap;
use std::sync::Arc;

use whipcrack_core::backend::{Error, Filled};
use whipcrack_core::plan::{self, Allocation, Home, Plan};
use whipcrack_core::transfer::STAGING_BYTES;

use crate::driver::{Address, Context, Memory, Pinned, Staging, Stream};

/// The alignment of constants, which share one allocation.
const ALIGNMENT: usize = 256;

// The plans' scratch allocations are numbered from zero, so these are free.
pub(crate) const WORKSPACE: Allocation = Allocation::Scratch(usize::MAX);
pub(crate) const COUNTERS: Allocation = Allocation::Scratch(usize::MAX - 1);

/// The address and the size of each allocation.
pub(crate) type Places = BTreeMap<Allocation, (Address, usize)>;

pub(crate) struct Allocations {
    pub places: Places,
    pub on_host: BTreeMap<Allocation, Pinned>,
    _on_device: Vec<Memory>,
}

/// Takes the memory and gives it its first contents.
pub(crate) fn allocate(
    context: &Arc<Context>,
    plans: &[Arc<Plan>],
    workspace: [usize; 2],
    filled: &Filled,
) -> Result<Allocations, Error> {
    let (scratch, zeros) = (Home::Scratch(usize::MAX), Home::State(String::new()));
    let plan = plan::Memory::of(plans);
    let (needed, plan::Memory(mut wanted)) = (plan.pinned(), plan);
    wanted.extend([(WORKSPACE, (workspace[0], &scratch)), (COUNTERS, (workspace[1], &zeros))]);
    let is_constant = |home: &Home| matches!(home, Home::Constant(_) | Home::Packed(..));
    let constants = || {
        wanted
            .values()
            .filter(|(_, home)| is_constant(home))
            .map(|(bytes, _)| bytes.next_multiple_of(ALIGNMENT))
    };

    let mut memory = vec![Memory::new(context, constants().sum())?];
    let (mut next, mut places) = (memory[0].address(), Places::new());
    let part = constants().max().unwrap_or(0).min(STAGING_BYTES);
    let mut stagings = [Staging::new(context, part)?, Staging::new(context, part)?];
    let (stream, mut on_host, mut pinned) = (Stream::new(context)?, BTreeMap::new(), 0);
    for (allocation, &(bytes, home)) in &wanted {
        let address = if let Home::Pinned(..) = home {
            let mut memory = Pinned::new(context, bytes).map_err(|error| match error {
                Error::OutOfMemory(_) => Error::CannotPin { needed, pinned },
                other => other,
            })?;
            // SAFETY: no kernel has its address yet.
            home.pin(unsafe { memory.bytes_mut() });
            pinned += bytes;
            on_host.entry(allocation.clone()).or_insert(memory).address()?
        } else if is_constant(home) {
            let start = next;
            next += bytes.next_multiple_of(ALIGNMENT) as Address;
            home.contents(STAGING_BYTES, &mut |offset, len, fill| {
                stagings.swap(0, 1);
                fill(&mut stagings[0].wait()?[..len]);
                stream.upload(&mut stagings[0], [(0..len, start + offset as Address)])
            })?;
            start
        } else {
            memory.push(Memory::new(context, bytes)?);
            let start = memory[memory.len() - 1].address();
            // Scratch memory starts as NaN, so that reading it before it is written cannot go unnoticed.
            stream.fill(start, bytes, if matches!(home, Home::State(_)) { 0 } else { u32::MAX })?;
            start
        };
        places.insert(allocation.clone(), (address, bytes));
        filled(home);
    }
    stream.finish()?;
    Ok(Allocations { places, on_host, _on_device: memory })
}
