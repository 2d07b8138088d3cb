//! The kernels that bring weights from host memory.

use whipcrack_core::plan::{Admit, Fetch};
use whipcrack_lowering::THREADS;

use super::Job;
use crate::source::skeleton;
use crate::{Binding, Launch, hooks};

const CHOSEN: &str = "chosen(row: u32, col: u32) -> u32";

impl Job<'_> {
    pub(super) fn fetch(&self, fetch: &Fetch) -> Launch {
        let ((constants, grid), mut source) = (self.lowering.fetch(fetch), self.source(THREADS));
        source.constants(&constants);
        let (cache, cached) = fetch.cache.clone().unwrap_or((fetch.source, 0_u32.into()));
        let arrays = [("source", fetch.source), ("cache", cache), ("destination", fetch.target)];
        for (name, buffer) in arrays {
            source.bind(name, Binding::Buffer(buffer), "vec4<u32>");
        }
        source.bind("traffic", Binding::Buffer(fetch.traffic), "atomic<u32>");
        let chosen = fetch.choice.as_ref().map_or(0_u32.into(), |choice| choice.expert.clone());
        hooks::value(&mut source, CHOSEN, &chosen);
        hooks::value(&mut source, "place(row: u32, col: u32) -> u32", &fetch.place);
        hooks::value(&mut source, "cached(row: u32, col: u32) -> u32", &cached);
        source.include(skeleton!("fetch"));
        Launch { bus_bytes: self.lowering.bus_bytes(fetch), ..source.launch("fetch", grid) }
    }

    pub(super) fn admit(&self, admit: &Admit) -> Launch {
        let ((constants, grid), mut source) = (self.lowering.admit(admit), self.source(THREADS));
        source.constants(&constants);
        source.bind("table", Binding::Buffer(admit.table), "u32");
        hooks::value(&mut source, CHOSEN, &admit.choice.expert);
        hooks::value(&mut source, "admitted(col: u32) -> u32", &admit.admitted);
        source.include(skeleton!("admit"));
        source.launch("admit", grid)
    }
}
