//! Cases for the gated delta rule, at lengths around the edges of its chunks.

use whipcrack_runtime::probes::DeltaSetup as Setup;

use super::Case;

pub(super) fn cases() -> Vec<Case> {
    let (usual, small) = (Setup::new(2, 4, 128), Setup::new(1, 3, 32));
    let hard = |forgetting, key_offset| Setup { forgetting, key_offset, ..Setup::new(1, 1, 128) };
    let everywhere = [usual.scan(129), usual.decode(9), usual.gated(1), small.scan(1)];
    let lengthy = [
        usual.scan(63),
        usual.scan(64),
        small.gated(5),
        hard(0.0, 4.0).scan(65),
        hard(100.0, 0.0).scan(65),
    ];
    let lengthy = lengthy.map(|probe| Case::from(probe).lengthy());
    everywhere.map(Case::from).into_iter().chain(lengthy).collect()
}
