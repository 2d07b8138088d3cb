//! Cases for attention, over shuffled pages in which every unused cell is NaN.

use whipcrack_core::graph::{Attention, Element, Op, PAGE, Shape};
use whipcrack_core::plan::Role;

use super::graphs::{Batch, Bench, HALVES};
use super::{Case, noise};

#[derive(Clone, Copy)]
struct Setup {
    heads: usize,
    kv_heads: usize,
    size: usize,
    /// Positions already in the cache of the longest sequence.
    depth: usize,
    /// Scales the queries. Sharp scores make the running maximum jump.
    sharpness: f32,
}

pub(super) fn cases() -> Vec<Case> {
    let setup =
        |heads, kv_heads, size, depth, sharpness| Setup { heads, kv_heads, size, depth, sharpness };
    let setups = [
        setup(14, 2, 64, 0, 1.0),
        setup(3, 3, 80, 70, 1.0),
        setup(8, 2, 128, 1100, 1.0),
        setup(20, 1, 64, 200, 8.0),
        setup(4, 1, 256, 130, 2.0),
        setup(8, 1, 512, 90, 2.0),
    ];
    let case = |setup: Setup, batch: Batch| {
        let name = format!(
            "attention/{} heads on {} of {} at depth {}",
            setup.heads, setup.kv_heads, setup.size, setup.depth
        );
        batch.case(&name, HALVES, move |b| attend(b, setup))
    };
    let batches = [Batch::decode(1), Batch::decode(3), Batch::prompt(37)];
    setups.into_iter().flat_map(|setup| batches.map(|batch| case(setup, batch))).collect()
}

fn attend(b: &Bench, Setup { heads, kv_heads, size, depth, sharpness }: Setup) {
    let rows = b.batch.rows;
    let place = |row: usize| {
        if b.batch.role == Role::Prompt { (1, depth + row) } else { (row, depth / (row + 1)) }
    };
    let (sequences, pages) = (3, (depth + rows).div_ceil(PAGE));
    let mut table: Vec<u32> = (0..(sequences * pages) as u32).collect();
    b.rng().shuffle(&mut table);
    let cell = |sequence: usize, position: usize| {
        table[sequence * pages + position / PAGE] as usize * PAGE + position % PAGE
    };

    let cells = b.ids(|row| cell(place(row).0, place(row).1));
    let [keys, values] = [(); 2].map(|()| {
        let (mut rng, width) = (b.rng(), kv_heads * size);
        let mut cache = vec![f32::NAN; table.len() * PAGE * width];
        for (sequence, end) in (0..if b.batch.role == Role::Prompt { 1 } else { rows }).map(place) {
            for position in 0..end {
                cache[cell(sequence, position) * width..][..width]
                    .copy_from_slice(&noise(&mut rng, width, 1.0));
            }
        }
        b.halves(&[table.len() * PAGE, kv_heads, size], &cache)
            .scatter(cells, b.input(&[kv_heads, size]))
            .id
    });
    b.output(b.g.push(Op::Attention(Attention {
        queries: (b.input(&[heads, size]) * sharpness).id,
        keys,
        values,
        pages: b.state(Element::U32, Shape::fixed(&[sequences, pages]), table.clone()).id,
        sequences: b.ids(|row| place(row).0).id,
        positions: b.ids(|row| place(row).1).id,
        scale: (size as f32).sqrt().recip(),
    })));
}
