//! Which memory a device's buffers go to, and how much of it is left.

use ash::vk::MemoryPropertyFlags as Flags;
use whipcrack_core::backend::Kind;

use crate::facts::{Facts, Heap};

/// Left in each heap for pipelines, command buffers and the unused ends of blocks: this part of it,
/// but no more than this many bytes.
const RESERVE: (usize, usize) = (32, 192 << 20);

/// The heaps that buffers may use, best first, each with its best type first.
pub(crate) struct Heaps(Vec<Heap>);

impl Heaps {
    /// On a card, only its largest heap: a second one is the host's small window into it. Unified
    /// memory is all alike, however the driver divides it.
    pub fn of(facts: &Facts) -> Self {
        let plain =
            Flags::DEVICE_LOCAL | Flags::HOST_VISIBLE | Flags::HOST_COHERENT | Flags::HOST_CACHED;
        let mut heaps: Vec<Heap> = facts.heaps.clone();
        for heap in &mut heaps {
            heap.budget -= (heap.budget / RESERVE.0).min(RESERVE.1);
            heap.types.retain(|&(_, flags)| plain.contains(flags));
            heap.types
                .sort_by_key(|&(_, flags)| (flags ^ Flags::DEVICE_LOCAL).as_raw().count_ones());
        }
        heaps.retain(|heap| !heap.types.is_empty());
        let is_local =
            |heap: &Heap| heap.types.iter().any(|(_, flags)| flags.contains(Flags::DEVICE_LOCAL));
        // A busy card can have less left than its window, which the host sees all of.
        let is_hidden = |heap: &Heap| !heap.types[0].1.contains(Flags::HOST_VISIBLE);
        heaps.sort_by_key(|heap| (is_local(heap), is_hidden(heap), heap.budget));
        heaps.reverse();
        heaps.truncate(if facts.kind == Kind::Discrete { 1 } else { usize::MAX });
        Self(heaps)
    }

    pub fn room(&self) -> usize {
        self.0.iter().map(|heap| heap.budget).sum()
    }

    /// Takes room from the first heap that has it, and names a memory type among those `allowed`.
    pub fn take(&mut self, bytes: usize, allowed: u32) -> Option<u32> {
        self.0.iter_mut().filter(|heap| heap.budget >= bytes).find_map(|heap| {
            let &(number, _) = heap.types.iter().find(|(number, _)| allowed >> number & 1 == 1)?;
            heap.budget -= bytes;
            Some(number)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::profiles::{HOST, LOCAL, PROFILES, heaps};

    const MIB: usize = 1 << 20;

    fn device(kind: Kind, list: &[(usize, &[Flags])]) -> Heaps {
        Heaps::of(&Facts { kind, heaps: heaps(list), ..(PROFILES[0].facts)() })
    }

    #[test]
    fn buffers_stay_out_of_a_cards_window_even_when_the_card_is_full() {
        for own in [24 << 10, 200] {
            let list =
                [(256 * MIB, &[LOCAL | HOST][..]), (own * MIB, &[LOCAL]), (1 << 36, &[HOST])];
            let mut card = device(Kind::Discrete, &list);
            let types: Vec<u32> = std::iter::from_fn(|| card.take(MIB, u32::MAX)).collect();
            assert!(types.iter().all(|&number| number == 1));
            assert!((own * 9 / 10..own).contains(&types.len()));
        }
    }

    #[test]
    fn a_card_that_the_host_sees_whole_prefers_its_unmapped_type() {
        let mut card = device(Kind::Discrete, &[(8 << 30, &[LOCAL | HOST, LOCAL])]);
        assert_eq!([card.take(MIB, 0b11), card.take(MIB, 0b01)], [Some(1), Some(0)]);
    }

    #[test]
    fn unified_heaps_of_one_and_two_gib_hold_two_and_a_half() {
        let mut unified =
            device(Kind::Integrated, &[(1 << 30, &[HOST]), (2 << 30, &[LOCAL | HOST])]);
        assert!(unified.room() > 2560 * MIB);
        let types: Vec<u32> = (0..64).map(|_| unified.take(40 * MIB, u32::MAX).unwrap()).collect();
        assert_eq!((types[0], types[63]), (1, 0));
        assert_eq!(unified.take(1 << 30, u32::MAX), None);
    }
}
