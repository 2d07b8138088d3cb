//! The choice of kernel paths, from a device's facts, its class's preferences and the user's
//! switches.

use whipcrack_core::backend::{Device, Error};
use whipcrack_shaders::{Matrices, Shape, Subgroups, Target};

use crate::Options;
use crate::facts::Facts;
use crate::heaps::Heaps;
use crate::profiles::Preferences;

/// Kernel paths that can be switched off, with what each is. Each leaves a plainer path than the
/// last.
pub const SWITCHES: &[(&str, &str)] = &[
    (SQUARE_MATRIX, "prefer square cooperative matrices to other shapes"),
    (F16_MATMUL, "run prefill on f16 cooperative matrices, not int8 ones"),
    (INT8_MATRIX, "use int8 cooperative matrices where they are chosen"),
    (COOPERATIVE_MATRIX, "run prefill on the device's matrix units"),
    (INTEGER_DOT, "use the packed integer dot product instruction"),
    (F16_TYPE, "use f16 as a type in shaders"),
];

const SQUARE_MATRIX: &str = "square-matrix";
const F16_MATMUL: &str = "half-products";
const INT8_MATRIX: &str = "byte-matrix";
const COOPERATIVE_MATRIX: &str = "cooperative-matrix";
const INTEGER_DOT: &str = "integer-dot";
const F16_TYPE: &str = "half-floats";

/// The target for a device, or what the device lacks.
pub(crate) fn choose(facts: &Facts, options: &Options) -> Result<Target, Error> {
    let (preferences, [least, most]) = (Preferences::of(facts), facts.subgroups);
    let lacks = |what: &str| Err(Error::Unavailable(format!("{} lacks {what}", facts.name)));
    if most < 4 || least > 64 {
        return lacks("subgroups of 4 to 64");
    }
    if let Some(size) = options
        .subgroup
        .filter(|s| !(least.max(4)..=most.min(64)).contains(s) || !s.is_power_of_two())
    {
        return lacks(&format!(
            "subgroups of {size}; it has the powers of two from {least} to {most}"
        ));
    }
    let nearest = |size: usize| options.subgroup.unwrap_or(size).clamp(least, most);
    let Subgroups { streams, tiles, matrices } = preferences.subgroups;
    let [streams, tiles, matrices] = [streams, tiles, matrices].map(nearest);
    let narrowest = streams.min(tiles).min(matrices);
    let threads = facts.threads.min(facts.max_subgroups.saturating_mul(narrowest));
    let shared_bytes = facts.shared_bytes.min(options.shared_bytes.unwrap_or(usize::MAX));
    for (holds, what) in [
        (threads >= 256, "workgroups of 256"),
        (shared_bytes >= 32 << 10, "32 KiB of shared memory"),
        (facts.bindings >= 12, "12 storage buffers"),
    ] {
        if !holds {
            return lacks(what);
        }
    }
    Ok(Target {
        subgroups: Subgroups { streams, tiles, matrices },
        threads,
        shared_bytes,
        integer_dot: options.allow(INTEGER_DOT),
        has_f16: facts.has_f16 && options.allow(F16_TYPE),
        f16_modes: facts.f16_modes,
        matrices: choose_matrices(facts, options, matrices),
        matrix_attention: preferences.matrix_attention && !preferences.few_registers,
        matvec_sums: preferences.matvec_sums,
        few_registers: preferences.few_registers,
        unrolls: preferences.unrolls,
        subgroup_barriers: preferences.subgroup_barriers,
        processors: facts.processors.unwrap_or(preferences.processors),
        // Byte offsets stay clear of the sign bit, which not every driver treats as a digit.
        buffer_bytes: facts.buffer_bytes.min(1 << 31) / 16 * 16,
        bindings: facts.bindings.min(32),
    })
}

fn choose_matrices(facts: &Facts, options: &Options, subgroup: usize) -> Option<Matrices> {
    let preferences = Preferences::of(facts);
    let allowed = options.allow(COOPERATIVE_MATRIX) && options.allow(F16_TYPE);
    if !allowed
        || !facts.has_f16
        || preferences.avoids_matrices
        || subgroup > preferences.matrix_lanes
    {
        return None;
    }
    let is_square = |Shape { m, n, k }| m == n && n == k;
    let wants_square = options.allow(SQUARE_MATRIX);
    let candidate = |&f16: &Shape| {
        let Preferences { fragments, operands, .. } = preferences;
        let side = f16.sides().into_iter().fold(0, usize::max);
        let matrices = Matrices { f16, int8: None, side, fragments, operands };
        (f16.sides().iter().all(|side| [8, 16].contains(side)) && matrices.suit(subgroup))
            .then_some(matrices)
    };
    let matrices = facts.f16_shapes.iter().filter_map(candidate).max_by_key(|m| {
        (is_square(m.f16) == wants_square, m.f16.sides().iter().product::<usize>())
    })?;

    // Sums of int8 become f32, so the device must have those in the same shape.
    let wanted =
        options.allow(INT8_MATRIX) && (preferences.prefers_int8 || !options.allow(F16_MATMUL));
    let fits = |&&Shape { m, n, k }: &&Shape| {
        (m, n) == (matrices.f16.m, matrices.f16.n) && [8, 16, 32].contains(&k)
    };
    let int8 = facts.int8_shapes.iter().filter(fits).max().copied();
    Some(Matrices { int8: int8.filter(|_| wanted), ..matrices })
}

pub(crate) fn describe(index: usize, facts: &Facts, target: &Target) -> Device {
    Device {
        backend: "vulkan",
        index,
        name: facts.name.clone(),
        uuid: facts.uuid,
        driver: facts.driver.clone(),
        kind: facts.kind,
        memory: Some(Heaps::of(facts).room()),
        path: target.describe(),
    }
}

#[cfg(test)]
mod tests {
    use ash::vk::DriverId;

    use super::*;
    use crate::profiles::PROFILES;

    fn facts(name: &str) -> Facts {
        (PROFILES.iter().find(|profile| profile.name == name).unwrap().facts)()
    }

    fn shapes(name: &str, disabled: &[&str]) -> Option<([usize; 3], Option<[usize; 3]>)> {
        let disabled = disabled.iter().map(|name| name.to_string()).collect();
        let options = Options { disabled, ..Options::default() };
        let subgroup = choose(&facts(name), &options).unwrap().subgroups.matrices;
        choose_matrices(&facts(name), &options, subgroup)
            .map(|m| (m.f16.sides(), m.int8.map(Shape::sides)))
    }

    #[test]
    fn matrices_follow_the_device_and_the_switches() {
        assert_eq!(shapes("battlemage", &[]), Some(([8, 16, 16], None)));
        assert_eq!(shapes("alchemist", &[]), None);
        assert_eq!(shapes("nvidia", &[]), Some(([16; 3], None)));
        assert_eq!(shapes("nvidia", &[F16_MATMUL]), Some(([16; 3], Some([16, 16, 32]))));
        assert_eq!(shapes("nvidia", &[SQUARE_MATRIX]), Some(([16, 8, 16], None)));
        assert_eq!(shapes("nvidia", &[F16_TYPE]), None);
    }

    #[test]
    fn an_rtx_20_keeps_attention_off_its_matrices() {
        let target = |warps| {
            choose(&Facts { warps: Some(warps), ..facts("nvidia") }, &Options::default()).unwrap()
        };
        assert_eq!([32, 48].map(|warps| target(warps).matrix_attention), [false, true]);
        assert!(target(32).matrices.is_some());
    }

    #[test]
    fn amds_own_compiler_gets_no_matrices() {
        let has_matrices = |driver_id| {
            let facts = Facts { driver_id, ..facts("rdna3") };
            choose(&facts, &Options::default()).unwrap().matrices.is_some()
        };
        let drivers = [DriverId::MESA_RADV, DriverId::AMD_OPEN_SOURCE, DriverId::AMD_PROPRIETARY];
        assert_eq!(drivers.map(has_matrices), [true, false, false]);
    }

    #[test]
    fn a_device_that_lacks_something_is_refused_by_name() {
        let refusal = |facts: Facts, subgroup: Option<usize>| {
            choose(&facts, &Options { subgroup, ..Options::default() }).unwrap_err().to_string()
        };
        let small = Facts { shared_bytes: 16 << 10, ..facts("rdna2") };
        assert_eq!(refusal(small, None), "Radeon RX 6800 XT lacks 32 KiB of shared memory");
        assert!(refusal(facts("rdna2"), Some(16)).ends_with("from 32 to 64"));
        assert!(refusal(facts("rdna2"), Some(48)).contains("subgroups of 48"));
    }
}
