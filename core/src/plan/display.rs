//! Plans as text.

use std::fmt;

use super::{Admit, Buffer, Choice, Fetch, Home, Kernel, Plan, Routing, RowLoop, Step, Store};
use crate::expr::BufferId;

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (tokens, outputs) = (self.capacity.tokens, self.capacity.outputs);
        writeln!(f, "{:?} plan for up to {tokens} tokens and {outputs} outputs\n", self.role)?;
        for (index, buffer) in self.buffers.iter().enumerate() {
            writeln!(f, "{}: {buffer}", BufferId(index))?;
        }
        for (index, step) in self.steps.iter().enumerate() {
            let barrier = if step.barrier { "barrier\n" } else { "" };
            let tuned = (step.schedule > 0).then(|| format!(" (schedule {})", step.schedule));
            let (tuned, Step { rows, kernel, .. }) = (tuned.unwrap_or_default(), step);
            write!(f, "\n{barrier}{index}{tuned}: for row in {rows}: {kernel}")?;
        }
        Ok(())
    }
}

impl fmt::Display for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rows, width, element, home } = self;
        match home {
            Home::Scratch(slot) => write!(f, "{element}[{rows}, {width}] in scratch {slot}"),
            Home::Tiles(slot, _) => write!(f, "{element}[{rows}, {width}] tiled in scratch {slot}"),
            Home::State(name) => write!(f, "{element}[{rows}, {width}] state {name}"),
            Home::Constant(tensor) => write!(f, "{element}[{rows}, {width}] {}", tensor.name),
            Home::Packed(tensor, packing)
            | Home::Pinned(tensor, packing)
            | Home::Staged(tensor, packing, _) => {
                let (format, tile) = (tensor.format.name, packing.tile_rows);
                write!(f, "{format}[{rows}, {width}] {} in tiles of {tile}", tensor.name)?;
                match home {
                    Home::Pinned(..) => write!(f, ", on the host"),
                    Home::Staged(.., number) => write!(f, ", in staging {number}"),
                    _ => Ok(()),
                }
            }
        }
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rows(rows) => write!(f, "rows\n{rows}"),
            Self::Matmul(matmul) => {
                let gathered = matmul.gathered_row.as_ref().map(|row| format!("[{row}]"));
                writeln!(f, "matmul with {}{}", matmul.input, gathered.unwrap_or_default())?;
                if let Some(Routing { expert, slots, experts, fan, .. }) = &matmul.routing {
                    writeln!(
                        f,
                        "  for col in {slots}, fanning {fan:?}: expert {expert} of {experts}"
                    )?;
                }
                if let Some(prologue) = &matmul.prologue {
                    write!(
                        f,
                        "{}",
                        RowLoop { stores: prologue.stores[1..].to_vec(), ..prologue.clone() }
                    )?;
                    writeln!(f, "    input[col] = {}", prologue.stores[0].value)?;
                }
                matmul.segments.iter().try_for_each(|segment| {
                    writeln!(f, "  for col in {}", segment.width)?;
                    for (n, operand) in segment.operands.iter().enumerate() {
                        writeln!(f, "    acc{n} = dot {}[{}]", operand.weights, operand.row)?;
                    }
                    stores(f, &segment.stores)
                })
            }
            Self::Gather(gather) => {
                writeln!(f, "gather {}[{}]", gather.table, gather.index)?;
                stores(f, &gather.stores)
            }
            Self::Attention(a) => {
                let (queries, keys, values) = (a.queries, a.keys, a.values);
                writeln!(
                    f,
                    "attention of {queries} over {keys}, {values} in heads of {}",
                    a.head_size
                )?;
                let window = a.window.map_or_else(String::new, |len| format!("at most {len} "));
                let (position, pages, sequence) = (&a.position, a.pages, &a.sequence);
                writeln!(f, "  {window}up to position {position} of {pages}[{sequence}]")?;
                a.start.iter().try_for_each(|start| writeln!(f, "  from position {start}"))?;
                a.cap.iter().try_for_each(|cap| writeln!(f, "  soft cap {cap}"))?;
                a.sink.iter().try_for_each(|sink| writeln!(f, "  sink {sink}"))?;
                stores(f, &a.stores)
            }
            Self::DeltaRule(d) => {
                let (heads, key_heads, size) = (d.value_heads, d.key_heads, d.head_size);
                writeln!(
                    f,
                    "delta rule on {} in {heads} heads on {key_heads} of {size}",
                    d.states
                )?;
                let words = Vec::from_iter(d.recurrence.words().iter().map(ToString::to_string));
                match d.recurrence.log() {
                    Some(log) => writeln!(f, "  steps logged in {log}: {}", words.join(", "))?,
                    None => writeln!(f, "  scan: {}", words.join(", "))?,
                }
                writeln!(f, "  query {}\n  key {}\n  value {}", d.query, d.key, d.value)?;
                writeln!(f, "  decay {}\n  beta {}", d.decay, d.beta)?;
                stores(f, &d.stores)
            }
            Self::ArgMax(argmax) => {
                writeln!(f, "argmax\n  for col in {}: {}", argmax.width, argmax.value)?;
                stores(f, &argmax.stores)
            }
            Self::Largest(l) => {
                writeln!(f, "largest {}\n  for col in {}: {}", l.count, l.width, l.value)?;
                stores(f, &l.stores)
            }
            Self::Cutoff(c) => {
                writeln!(f, "cutoff at {}\n  for col in {}: {}", c.goal, c.width, c.value)?;
                writeln!(f, "  weighing {}", c.weight)?;
                stores(f, &c.stores)
            }
            Self::TopK(top) => {
                writeln!(f, "top {}\n  for col in {}: {}", top.count, top.width, top.value)?;
                stores(f, &top.stores)
            }
            Self::Fetch(Fetch { source, blocks, part, choice, cache, target, place, .. }) => {
                writeln!(f, "fetch vectors {part:?}")?;
                choice.iter().try_for_each(|choice| writeln!(f, "  only {choice}"))?;
                write!(f, "  for col in {blocks}: {target}[{place}] = ")?;
                cache.iter().try_for_each(|(cache, block)| write!(f, "{cache}[{block}] or "))?;
                writeln!(f, "{source}[col]")
            }
            Self::Admit(Admit { choice, admitted, slots, table }) => {
                writeln!(
                    f,
                    "admit {admitted} of col misses to the {slots} slots of {table}\n  {choice}"
                )
            }
        }
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "for col in {}: expert {}", self.slots, self.expert)
    }
}

impl fmt::Display for RowLoop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "  for col in {}", self.width)?;
        for (n, (reduction, value)) in self.reductions.iter().enumerate() {
            writeln!(f, "    acc{n} = {reduction:?} over {} of {value}", self.span)?;
        }
        stores(f, &self.stores)
    }
}

fn stores(f: &mut fmt::Formatter<'_>, stores: &[Store]) -> fmt::Result {
    stores.iter().try_for_each(|Store { buffer, row, col, value, when }| {
        write!(f, "    {buffer}[{row}, {col}] = {value}")?;
        if when.constant().is_some() { writeln!(f) } else { writeln!(f, " if {when}") }
    })
}
