//! Cases for attention.

use whipcrack_core::formats;
use whipcrack_core::graph::Element::{self, F16};
use whipcrack_runtime::probes::{AttentionSetup as Setup, Batch};

use super::Case;

const Q8_0: Element = Element::Blocks(&formats::Q8_0);
const Q4_0: Element = Element::Blocks(&formats::Q4_0);

pub(super) fn cases() -> Vec<Case> {
    let setup = Setup::new;
    let setups = [
        setup(14, 2, 64, 0, 1.0),
        setup(8, 2, 128, 1100, 1.0),
        setup(20, 1, 64, 200, 8.0),
        setup(4, 1, 256, 130, 2.0),
        setup(8, 1, 512, 90, 2.0),
        Setup { window: Some(5), ..setup(2, 2, 64, 100, 4.0) },
        Setup { window: Some(300), ..setup(8, 2, 256, 700, 1.0) },
        Setup { text: Some(75), ..setup(3, 3, 32, 140, 4.0) },
        Setup { sinks: true, ..setup(16, 2, 64, 300, 2.0) },
        Setup { types: [Q8_0; 2], ..setup(4, 2, 80, 150, 1.0) },
        Setup { types: [F16, Q8_0], ..setup(4, 1, 512, 70, 1.0) },
        Setup { types: [Q8_0, F16], window: Some(64), ..setup(6, 3, 64, 40, 2.0) },
        Setup { types: [Q4_0; 2], cap: Some(2.0), ..setup(4, 2, 80, 150, 4.0) },
        Setup { types: [Q8_0, Q4_0], ..setup(5, 1, 576, 70, 1.0) },
    ];
    let batches = [Batch::decode(1), Batch::decode(3), Batch::prompt(37)];
    let deep = [
        // With one KV head a row has so many strands that their merge takes several turns.
        (setup(4, 1, 64, 5300, 4.0), Batch::decode(1)),
        // With many it has few, each of which then takes several splits.
        (setup(40, 20, 32, 7000, 4.0), Batch::decode(1)),
        (Setup { window: Some(4500), ..setup(32, 32, 32, 4700, 2.0) }, Batch::decode(3)),
    ];
    let probes = setups.into_iter().flat_map(|setup| batches.map(|batch| (setup, batch)));
    probes.chain(deep).map(|(setup, batch)| setup.probe(batch).into()).collect()
}
