//! Cases for attention, over shuffled pages in which every cell that no row sees is NaN.

use whipcrack_core::graph::Element::{F16, Q8_0};
use whipcrack_core::graph::{Attention, Element, Op, PAGE, Shape};
use whipcrack_core::plan::Role;

use super::Case;
use super::graphs::{Batch, Bench, HALVES, exact};

#[derive(Clone, Copy)]
struct Setup {
    heads: usize,
    kv_heads: usize,
    size: usize,
    /// Positions already in the cache of the longest sequence.
    depth: usize,
    /// Scales the queries. Sharp scores make the running maximum jump.
    sharpness: f32,
    window: Option<usize>,
    /// Of the keys, and of the values.
    types: [Element; 2],
}

pub(super) fn cases() -> Vec<Case> {
    let setup = |heads, kv_heads, size, depth, sharpness| Setup {
        heads,
        kv_heads,
        size,
        depth,
        sharpness,
        window: None,
        types: [F16; 2],
    };
    let setups = [
        setup(14, 2, 64, 0, 1.0),
        setup(3, 3, 80, 70, 1.0),
        setup(8, 2, 128, 1100, 1.0),
        setup(20, 1, 64, 200, 8.0),
        setup(4, 1, 256, 130, 2.0),
        setup(8, 1, 512, 90, 2.0),
        Setup { window: Some(5), ..setup(2, 2, 64, 100, 4.0) },
        Setup { window: Some(300), ..setup(8, 2, 256, 700, 1.0) },
        Setup { types: [Q8_0; 2], ..setup(4, 2, 80, 150, 1.0) },
        Setup { types: [F16, Q8_0], ..setup(4, 1, 512, 70, 1.0) },
        Setup { types: [Q8_0, F16], window: Some(64), ..setup(6, 3, 64, 40, 2.0) },
    ];
    let case = |setup: Setup, batch: Batch| {
        let Setup { heads, kv_heads, size, depth, types: [keys, values], .. } = setup;
        let mut name = format!("attention/{heads} heads on {kv_heads} of {size} at depth {depth}");
        name.extend(setup.window.map(|window| format!(" in a window of {window}")));
        name.extend((setup.types != [F16; 2]).then(|| format!(" in {keys} and {values}")));
        batch.case(&name, HALVES, move |b| attend(b, setup))
    };
    let batches = [Batch::decode(1), Batch::decode(3), Batch::prompt(37)];
    setups.into_iter().flat_map(|setup| batches.map(|batch| case(setup, batch))).collect()
}

fn attend(b: &Bench, Setup { heads, kv_heads, size, depth, sharpness, window, types }: Setup) {
    let (rows, prompt, width) = (b.batch.rows, b.batch.role == Role::Prompt, kv_heads * size);
    let place = |row: usize| if prompt { (1, depth + row) } else { (row, depth / (row + 1)) };
    let (sequences, pages) = (3, (depth + rows).div_ceil(PAGE));
    let mut table: Vec<u32> = (0..(sequences * pages) as u32).collect();
    b.rng().shuffle(&mut table);
    let cell = |sequence: usize, position: usize| {
        table[sequence * pages + position / PAGE] as usize * PAGE + position % PAGE
    };

    let cells = b.ids(|row| cell(place(row).0, place(row).1));
    let [keys, values] = types.map(|element| {
        let (mut rng, mut cache) = (b.rng(), vec![f32::NAN; table.len() * PAGE * width]);
        for (sequence, end) in (0..if prompt { 1 } else { rows }).map(place) {
            for position in window.map_or(0, |window| (end + 1).saturating_sub(window))..end {
                cache[cell(sequence, position) * width..][..width]
                    .copy_from_slice(&exact(&mut rng, width));
            }
        }
        let new = exact(&mut rng, rows * width);
        b.cache(element, [table.len() * PAGE, kv_heads, size], &cache)
            .scatter(cells, b.filled(&[kv_heads, size], |i| new[i]))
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
        window,
    })));
}
