//! Attention over shuffled pages, in which every cell that no row sees is NaN.

use whipcrack_core::graph::Element::F16;
use whipcrack_core::graph::{Attention, Element, Op, PAGE, Shape};
use whipcrack_core::plan::Role;

use super::harness::exact;
use super::{Batch, F16_ERROR, Harness, Probe};

/// The shape of an attention probe.
#[derive(Clone, Copy)]
pub struct Setup {
    /// Query heads.
    pub heads: usize,
    /// KV heads.
    pub kv_heads: usize,
    /// Elements in a head.
    pub size: usize,
    /// Positions already in the cache of the longest sequence.
    pub depth: usize,
    /// Scales the queries. Sharp scores make the running maximum jump.
    pub sharpness: f32,
    /// The sliding window.
    pub window: Option<usize>,
    /// The length of the texts that a sequence is cut into. A row sees its own, and in a prompt all of it.
    pub text: Option<usize>,
    /// Whether each head has a sink.
    pub sinks: bool,
    /// The soft cap of the scores.
    pub cap: Option<f32>,
    /// Of the keys, and of the values.
    pub types: [Element; 2],
}

impl Setup {
    /// With no window or sinks, and an f16 cache.
    pub fn new(heads: usize, kv_heads: usize, size: usize, depth: usize, sharpness: f32) -> Self {
        Self {
            heads,
            kv_heads,
            size,
            depth,
            sharpness,
            window: None,
            text: None,
            sinks: false,
            cap: None,
            types: [F16; 2],
        }
    }

    /// Its probe on a batch.
    pub fn probe(self, batch: Batch) -> Probe {
        let Self { heads, kv_heads, size, depth, types: [keys, values], .. } = self;
        let mut name = format!("attention/{heads} heads on {kv_heads} of {size} at depth {depth}");
        name.extend(self.window.map(|window| format!(" in a window of {window}")));
        name.extend(self.text.map(|len| format!(" in texts of {len}")));
        name.extend(self.sinks.then_some(" with sinks"));
        name.extend(self.cap.map(|cap| format!(" under a cap of {cap}")));
        name.extend((self.types != [F16; 2]).then(|| format!(" in {keys} and {values}")));
        Probe::new(&name, batch, F16_ERROR, move |b| attend(b, self))
    }
}

fn attend(b: &Harness, setup: Setup) {
    let Setup { heads, kv_heads, size, depth, sharpness, window, text, sinks, cap, types } = setup;
    let (rows, prompt, width) = (b.batch.rows, b.batch.role == Role::Prompt, kv_heads * size);
    let place = |row: usize| if prompt { (1, depth + row) } else { (row, depth / (row + 1)) };
    let start = |position: usize| text.map_or(0, |len| position / len * len);
    let last = |position: usize| match text {
        Some(len) if prompt => (start(position) + len).min(depth + rows) - 1,
        _ => position,
    };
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
            let in_window = window.map_or(0, |window| (end + 1).saturating_sub(window));
            for position in in_window.max(start(end))..end {
                cache[cell(sequence, position) * width..][..width]
                    .copy_from_slice(&exact(&mut rng, element, width));
            }
        }
        let new = exact(&mut rng, element, rows * width);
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
        positions: b.ids(|row| last(place(row).1)).id,
        starts: text.map(|_| b.ids(|row| start(place(row).1)).id),
        scale: (size as f32).sqrt().recip(),
        window,
        cap,
        // From one that takes no weight to one that takes all.
        sinks: sinks.then(|| {
            let sink = |head: usize| f32::to_bits([3.0, -1.0, -200.0, 5.0, 200.0][head % 5]);
            b.state(Element::F32, Shape::fixed(&[heads]), (0..heads).map(sink).collect()).id
        }),
    })));
}
