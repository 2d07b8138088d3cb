//! The order of a float sum, as a value.

/// The order in which a kernel adds the terms of one f32 sum, and so the bits of its result.
///
/// 1. The terms, numbered from zero, are cut into *runs* of [`run`](Self::run), of which the last
///    may be short. Run `r` belongs to partial sum `r % partials`.
/// 2. Each partial sum starts at `+0` and takes its runs in ascending order, as
///    [`within_run`](Self::within_run) says. One that has no run stays `+0`.
/// 3. The partial sums are put into groups, by [`grouping`](Self::grouping). Each group is folded
///    [`within_group`](Self::within_group), its members in ascending order.
/// 4. The groups' sums are folded [`across_groups`](Self::across_groups), in ascending order.
///
/// Every addition rounds to the nearest f32. A kernel may leave out an addition of `+0`, so the
/// sign of a result that is zero is not defined. [`SumOrder::sum`] is this definition as code.
///
/// A thread, or a fixed number of them, computes each partial sum: the size of a workgroup follows
/// from the order. The order depends on the step's shapes and on the device, and never on the rows
/// in a batch or on the schedule that tuning picks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SumOrder {
    /// Consecutive terms that go to the same partial sum.
    pub run: usize,
    /// [`Fold::Serial`] adds each term straight to the partial sum. [`Fold::Tree`] first sums the
    /// run on its own.
    pub within_run: Fold,
    /// The number of partial sums.
    pub partials: usize,
    /// Which partial sums are combined first.
    pub grouping: Grouping,
    /// How a group's partial sums are combined.
    pub within_group: Fold,
    /// How the groups' sums are combined.
    pub across_groups: Fold,
}

/// A way to add up a list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fold {
    /// From left to right: `((a + b) + c) + d`.
    Serial,
    /// The tree of the first `len / 2` values, plus the tree of the rest: `(a + b) + (c + d)`. This
    /// is what a butterfly of shuffles computes, from the lowest bit up.
    Tree,
}

/// A partition of the partial sums. Its number divides theirs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Grouping {
    /// Partial sum `p` is in group `p / size`.
    Adjacent {
        /// The partial sums in a group.
        size: usize,
    },
    /// Partial sum `p` is in group `p % groups`.
    Interleaved {
        /// The number of groups.
        groups: usize,
    },
}

impl SumOrder {
    /// Partial sums that take runs of terms in turn, with every addition from left to right.
    pub fn serial(partials: usize, run: usize) -> Self {
        Self {
            run,
            within_run: Fold::Serial,
            partials,
            grouping: Grouping::Adjacent { size: partials },
            within_group: Fold::Serial,
            across_groups: Fold::Serial,
        }
    }

    /// The number of groups.
    pub fn groups(&self) -> usize {
        match self.grouping {
            Grouping::Adjacent { size } => self.partials / size,
            Grouping::Interleaved { groups } => groups,
        }
    }

    /// The partial sums in a group.
    pub fn group_size(&self) -> usize {
        self.partials / self.groups()
    }

    /// Sums `terms` terms on the host. `accumulate(sum, n)` adds the n-th to `sum` as the kernel
    /// does, which for a matvec is with fused multiply-adds.
    pub fn sum(&self, terms: usize, mut accumulate: impl FnMut(f32, usize) -> f32) -> f32 {
        let mut partials = vec![0.0; self.partials];
        for (number, first) in (0..terms).step_by(self.run).enumerate() {
            let run = first..terms.min(first + self.run);
            let partial = &mut partials[number % self.partials];
            *partial = match self.within_run {
                Fold::Serial => run.fold(*partial, &mut accumulate),
                Fold::Tree => {
                    let terms = Vec::from_iter(run.map(|n| accumulate(0.0, n)));
                    *partial + Fold::Tree.apply(&terms, &|a, b| a + b)
                }
            };
        }
        self.combine(|n| partials[n], |a, b| a + b)
    }

    /// Steps 3 and 4 alone, for a caller that has computed each partial sum, perhaps as a vector.
    pub fn combine<T: Copy>(&self, partial: impl Fn(usize) -> T, add: impl Fn(T, T) -> T) -> T {
        let mut members = Vec::new();
        let group_sum = |group: usize| {
            members.clear();
            members.extend((0..self.group_size()).map(|n| match self.grouping {
                Grouping::Adjacent { size } => partial(group * size + n),
                Grouping::Interleaved { groups } => partial(n * groups + group),
            }));
            self.within_group.apply(&members, &add)
        };
        self.across_groups.apply(&Vec::from_iter((0..self.groups()).map(group_sum)), &add)
    }
}

impl Fold {
    /// Folds one or more values of any kind, such as a code generator's.
    pub fn apply<T: Copy>(self, values: &[T], add: &impl Fn(T, T) -> T) -> T {
        match (self, values.split_at(values.len() / 2)) {
            (Self::Tree, (low @ [_, ..], high)) => add(self.apply(low, add), self.apply(high, add)),
            _ => values.iter().copied().reduce(add).expect("a fold has a value"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Terms of many magnitudes, so that different orders round differently.
    fn terms<const N: usize>(seed: usize) -> [f32; N] {
        std::array::from_fn(|n| ((seed * N + n) as f32).sin() * 3_f32.powi((n * 5 % 7) as i32))
    }

    /// The order must give the formula's bits, and often not those of a plain sum.
    fn check<const N: usize>(order: SumOrder, formula: impl Fn([f32; N]) -> f32) {
        let mut unlike_plain = 0;
        for terms in (0..200).map(terms::<N>) {
            let sum = order.sum(N, |sum, n| sum + terms[n]);
            assert_eq!(sum.to_bits(), formula(terms).to_bits());
            unlike_plain += usize::from(sum != terms.iter().sum::<f32>());
        }
        assert!(unlike_plain > 20, "only {unlike_plain} sums tell the orders apart");
    }

    #[test]
    fn runs_go_to_the_partial_sums_in_turn() {
        check(SumOrder::serial(2, 2), |[a, b, c, d, e, f, g]| (a + b + e + f) + (c + d + g));
    }

    #[test]
    fn interleaved_groups_take_every_other_partial_sum() {
        let grouping = Grouping::Interleaved { groups: 4 };
        let order = SumOrder { grouping, across_groups: Fold::Tree, ..SumOrder::serial(8, 1) };
        check(order, |[a, b, c, d, e, f, g, h, i]| ((a + i + e) + (b + f)) + ((c + g) + (d + h)));
    }

    #[test]
    fn adjacent_groups_take_neighbours_and_partial_sums_may_be_empty() {
        let order = SumOrder { grouping: Grouping::Adjacent { size: 2 }, ..SumOrder::serial(8, 1) };
        check(order, |[a, b, c, d, e, f]| (a + b) + (c + d) + (e + f));
    }

    #[test]
    fn a_tree_puts_the_odd_value_on_the_right() {
        let tree = Fold::Tree;
        let order = SumOrder {
            within_run: tree,
            grouping: Grouping::Adjacent { size: 1 },
            across_groups: tree,
            ..SumOrder::serial(3, 3)
        };
        check(order, |[a, b, c, d, e, f, g, h, i, j]| {
            (a + (b + c) + j) + ((d + (e + f)) + (g + (h + i)))
        });
    }
}
