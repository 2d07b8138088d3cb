//! Cases that spread a model over one device, taken twice, against the same model in one piece.

use std::sync::Arc;

use whipcrack_core::Error;
use whipcrack_runtime::Options;
use whipcrack_runtime::devices::Split;

use super::bits::differences;
use super::families::{blueprint, differing};
use super::offload::{SEQUENCES, logits};
use super::{Case, Deviation, Subject};

pub(super) fn cases() -> Vec<Case> {
    let case = |family: &'static str| {
        let name = format!("bits/layers over several devices, {family}");
        Case::new(name, move |subject| against_whole(subject, family))
    };
    let others = ["gemma3", "qwen35moe", "gpt-oss", "lfm2"];
    let others = others.map(|it| case(it).only(Subject::is_hardware));
    [case("granitemoe").lengthy()].into_iter().chain(others).collect()
}

/// The subject, as two devices.
pub(super) fn doubled(subject: &Subject) -> Subject {
    let parts = [1.0, 2.0].map(|share| (subject.backend.clone(), share));
    let backend = Arc::new(Split::new(parts.into(), &subject.disabled));
    Subject { backend, disabled: subject.disabled.clone(), ..*subject }
}

fn against_whole(subject: &Subject, family: &str) -> Result<Deviation, Error> {
    let change = |it: &mut Options| (it.sequences, it.context) = (SEQUENCES, Some(512));
    let [whole, split] =
        [subject, &doubled(subject)].map(|it| logits(blueprint(it, family, change)?));
    Ok(differing(differences(&whole?.0, &split?.0)))
}
