//! Classes of device: one member's facts, and the preferences that suit them all.
//!
//! The facts come from Mesa 26's RADV and ANV and from the vendors' architecture guides. They serve
//! to plan for a device that is not there. A real one is always probed, and takes from here only the
//! preferences of the first class that it resembles.

use ash::vk::{DriverId, MemoryPropertyFlags as Flags};
use whipcrack_core::backend::Kind;
use whipcrack_shaders::{F16Modes, Shape, Subgroups};

use crate::facts::{Facts, Heap, is_amds_own};

const AMD: u32 = 0x1002;
const INTEL: u32 = 0x8086;
const NVIDIA: u32 = 0x10de;
const GIB: usize = 1 << 30;

pub(crate) struct Profile {
    pub name: &'static str,
    pub facts: fn() -> Facts,
    resembles: fn(&Facts) -> bool,
    preferences: Preferences,
}

/// What a device cannot tell: how it likes its kernels, and what its driver gets wrong.
#[derive(Clone, Copy)]
pub(crate) struct Preferences {
    /// Each gives way to the nearest size that the device has.
    pub subgroups: Subgroups,
    /// How many accumulator fragments a subgroup has registers for.
    pub fragments: usize,
    /// And how many A fragments beside them.
    pub operands: usize,
    /// Whether its int8 matrices beat its f16 ones by more than their scaling costs.
    pub prefers_int8: bool,
    /// Whether its matrices are slower than its integer dot product, or not to be trusted.
    pub avoids_matrices: bool,
    /// Whether its driver is trusted with flash attention on matrices.
    pub matrix_attention: bool,
    /// The widest subgroup with which its driver's matrices work.
    pub matrix_lanes: usize,
    /// How many of a matvec's sums a thread has registers for.
    pub matvec_sums: usize,
    pub few_registers: bool,
    pub unrolls: bool,
    pub subgroup_barriers: bool,
    /// To assume, if it does not tell.
    pub processors: usize,
}

const UNKNOWN: Preferences = Preferences {
    subgroups: Subgroups { streams: 32, tiles: 32, matrices: 32 },
    fragments: 4,
    operands: 8,
    prefers_int8: false,
    avoids_matrices: false,
    matrix_attention: true,
    matrix_lanes: usize::MAX,
    matvec_sums: 16,
    few_registers: false,
    unrolls: true,
    subgroup_barriers: true,
    processors: 8,
};

/// A driver may imitate matrices where the hardware has none.
const RDNA: Preferences = Preferences { avoids_matrices: true, ..UNKNOWN };
/// A wave of 64 holds a fragment of sums in half the registers that one of 32 needs. An operand
/// takes eight in either, twice what it does on other cards.
const WMMA: Preferences = Preferences {
    subgroups: Subgroups { streams: 32, tiles: 64, matrices: 64 },
    fragments: 16,
    ..UNKNOWN
};
/// A subgroup's registers are fixed in bytes: only the narrowest has 128 for each lane. ANV keeps
/// each accumulator twice.
const XE: Preferences = Preferences {
    subgroups: Subgroups { streams: 8, tiles: 8, matrices: 16 },
    fragments: 2,
    matvec_sums: 2,
    few_registers: true,
    ..UNKNOWN
};

pub(crate) const PROFILES: [Profile; 9] = [
    Profile {
        name: "amd-apu",
        facts: || Facts {
            kind: Kind::Integrated,
            subgroups: [64, 64],
            heaps: heaps(&[(5 * GIB, &[HOST]), (10 * GIB, &[LOCAL, LOCAL | HOST])]),
            ..radeon("Radeon Vega 8 (Renoir)", 8, 0)
        },
        resembles: |facts| facts.vendor == AMD && facts.subgroups[0] == 64,
        preferences: RDNA,
    },
    Profile {
        name: "rdna2",
        facts: || radeon("Radeon RX 6800 XT", 72, 16),
        resembles: |facts| facts.vendor == AMD && !facts.mixed_dot,
        preferences: RDNA,
    },
    Profile {
        name: "rdna3",
        facts: || with_wmma(radeon("Radeon RX 7900 XTX", 96, 24)),
        resembles: |facts| facts.vendor == AMD && !facts.float8,
        preferences: WMMA,
    },
    Profile {
        name: "rdna4",
        facts: || Facts { float8: true, ..with_wmma(radeon("Radeon RX 9070 XT", 64, 16)) },
        resembles: |facts| facts.vendor == AMD,
        preferences: WMMA,
    },
    Profile {
        name: "battlemage",
        facts: || Facts {
            subgroups: [16, 32],
            f16_shapes: vec![Shape::new(8, 16, 16)],
            int8_shapes: vec![Shape::new(8, 16, 32)],
            ..arc("Arc B580", 12)
        },
        resembles: |facts| facts.vendor == INTEL && facts.subgroups[0] >= 16,
        preferences: Preferences { processors: 20, ..XE },
    },
    Profile {
        name: "alchemist",
        facts: || Facts {
            f16_shapes: vec![Shape::new(8, 8, 16)],
            int8_shapes: vec![Shape::new(8, 8, 32)],
            max_subgroups: 128,
            ..arc("Arc A770", 16)
        },
        resembles: |facts| facts.vendor == INTEL && facts.kind == Kind::Discrete,
        // Users of other runtimes report matrix kernels that are slower than plain ones.
        preferences: Preferences { avoids_matrices: true, processors: 24, ..XE },
    },
    Profile {
        name: "intel-integrated",
        facts: || Facts {
            kind: Kind::Integrated,
            heaps: heaps(&[(12 * GIB, &[LOCAL, LOCAL | HOST])]),
            ..arc("Iris Xe (Tiger Lake)", 0)
        },
        resembles: |facts| facts.vendor == INTEL,
        preferences: Preferences { avoids_matrices: true, processors: 4, ..XE },
    },
    Profile {
        name: "nvidia",
        facts: || Facts {
            driver_id: DriverId::NVIDIA_PROPRIETARY,
            vendor: NVIDIA,
            subgroups: [32, 32],
            shared_bytes: 48 << 10,
            f16_shapes: vec![Shape::new(16, 16, 16), Shape::new(16, 8, 16), Shape::new(16, 8, 8)],
            int8_shapes: vec![Shape::new(16, 16, 32), Shape::new(16, 8, 32)],
            ..card("GeForce RTX 3060", Some(28), 12)
        },
        resembles: |facts| facts.vendor == NVIDIA,
        preferences: Preferences {
            fragments: 16,
            operands: 32,
            matvec_sums: 32,
            processors: 28,
            ..UNKNOWN
        },
    },
    Profile {
        name: "lavapipe",
        facts: || Facts {
            driver_id: DriverId::MESA_LLVMPIPE,
            kind: Kind::Software,
            subgroups: [8, 8],
            shared_bytes: 32 << 10,
            buffer_bytes: 128 << 20,
            f16_shapes: vec![Shape::new(8, 8, 8)],
            int8_shapes: vec![Shape::new(8, 8, 8)],
            heaps: heaps(&[(16 * GIB, &[LOCAL | HOST])]),
            ..card("llvmpipe", None, 0)
        },
        resembles: |facts| facts.driver_id == DriverId::MESA_LLVMPIPE,
        // It counts a subgroup's barrier as one of the workgroup's, and falls out of step when only
        // some subgroups reach it. With vectors of 512 bits it offers matrices, and crashes on them.
        preferences: Preferences {
            matrix_lanes: 8,
            fragments: 16,
            operands: 32,
            unrolls: false,
            subgroup_barriers: false,
            processors: 16,
            ..UNKNOWN
        },
    },
];

impl Preferences {
    pub fn of(facts: &Facts) -> Self {
        let preferences = class_of(facts).map_or(UNKNOWN, |profile| profile.preferences);
        // A generation's integrated parts are a fraction of its cards.
        let most = if facts.kind == Kind::Integrated { UNKNOWN.processors } else { usize::MAX };
        // The RTX 20 alone has 32 warps, and other runtimes have met faults in its compiler.
        let matrix_attention = preferences.matrix_attention && facts.warps != Some(32);
        // Skeletons index arrays of matrices in loops, which AMD's own compiler has got wrong.
        let avoids_matrices = preferences.avoids_matrices || is_amds_own(facts.driver_id);
        let processors = preferences.processors.min(most);
        Self { processors, matrix_attention, avoids_matrices, ..preferences }
    }
}

fn class_of(facts: &Facts) -> Option<Profile> {
    PROFILES.into_iter().find(|profile| (profile.resembles)(facts))
}

pub(crate) const LOCAL: Flags = Flags::DEVICE_LOCAL;
pub(crate) const HOST: Flags =
    Flags::from_raw(Flags::HOST_VISIBLE.as_raw() | Flags::HOST_COHERENT.as_raw());

/// Heaps from their sizes and their types' properties.
pub(crate) fn heaps(list: &[(usize, &[Flags])]) -> Vec<Heap> {
    let mut numbers = 0..;
    let heap = |&(budget, types): &(usize, &[Flags])| Heap {
        budget,
        types: types.iter().zip(&mut numbers).map(|(&flags, number)| (number, flags)).collect(),
    };
    list.iter().map(heap).collect()
}

/// A card with no matrices, whose memory the host sees through a window of 256 MiB.
fn card(name: &str, processors: Option<usize>, gib: usize) -> Facts {
    Facts {
        name: name.into(),
        driver: "a profile".into(),
        driver_id: DriverId::default(),
        vendor: 0,
        uuid: None,
        kind: Kind::Discrete,
        subgroups: [32, 32],
        max_subgroups: usize::MAX,
        threads: 1024,
        shared_bytes: 64 << 10,
        buffer_bytes: u32::MAX as usize,
        bindings: 1 << 16,
        has_f16: true,
        f16_modes: F16Modes { nearest: true, subnormal: true },
        f16_shapes: Vec::new(),
        int8_shapes: Vec::new(),
        mixed_dot: false,
        float8: false,
        processors,
        warps: None,
        heaps: heaps(&[(gib * GIB, &[LOCAL]), (16 * GIB, &[HOST]), (GIB / 4, &[LOCAL | HOST])]),
    }
}

fn radeon(name: &str, compute_units: usize, gib: usize) -> Facts {
    let card = card(name, Some(compute_units), gib);
    Facts { driver_id: DriverId::MESA_RADV, vendor: AMD, subgroups: [32, 64], ..card }
}

fn with_wmma(facts: Facts) -> Facts {
    Facts {
        f16_shapes: vec![Shape::new(16, 16, 16)],
        int8_shapes: vec![Shape::new(16, 16, 16)],
        mixed_dot: true,
        ..facts
    }
}

fn arc(name: &str, gib: usize) -> Facts {
    Facts {
        driver_id: DriverId::INTEL_OPEN_SOURCE_MESA,
        vendor: INTEL,
        subgroups: [8, 32],
        max_subgroups: 64,
        shared_bytes: 48 << 10,
        mixed_dot: true,
        ..card(name, None, gib)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_profile_is_of_its_own_class_and_a_stranger_of_none() {
        for profile in PROFILES {
            assert_eq!(class_of(&(profile.facts)()).map(|class| class.name), Some(profile.name));
        }
        assert!(class_of(&card("a stranger", None, 8)).is_none());
    }
}
