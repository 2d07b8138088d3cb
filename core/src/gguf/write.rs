//! The writer. It never seeks, and holds no tensor data.

use std::collections::VecDeque;
use std::io::{self, Write};

use super::value::Wire;
use super::{MAGIC, Metadata, VERSION};
use crate::formats::Format;
use crate::tensor::Tensor;

/// A tensor whose data is yet to be written.
#[derive(Clone, Copy, Debug)]
pub struct Entry<'a> {
    /// Its name.
    pub name: &'a str,
    /// How its data will encode numbers.
    pub format: &'static Format,
    /// Its dimensions, outermost first.
    pub shape: &'a [usize],
}

/// Writes a GGUF file whose tensor data arrives piece by piece.
pub struct Writer<W> {
    out: W,
    alignment: usize,
    position: usize,
    /// The bytes that each unfinished tensor still lacks.
    lacking: VecDeque<usize>,
}

/// Writes a whole file.
pub fn write(out: impl Write, metadata: &Metadata, tensors: &[Tensor]) -> io::Result<()> {
    let entries =
        tensors.iter().map(|t| Entry { name: &t.name, format: t.format, shape: &t.shape });
    let mut writer = Writer::new(out, metadata, &Vec::from_iter(entries))?;
    tensors.iter().try_for_each(|tensor| writer.append(&tensor.data))?;
    writer.finish().map(drop)
}

impl<W: Write> Writer<W> {
    /// Writes everything up to the tensor data.
    pub fn new(out: W, metadata: &Metadata, entries: &[Entry]) -> io::Result<Self> {
        let alignment = super::alignment(metadata).map_err(io::Error::other)?;
        let head = &mut MAGIC.to_vec();
        VERSION.write(head);
        (entries.len() as u64).write(head);
        (metadata.pairs.len() as u64).write(head);
        for (key, value) in &metadata.pairs {
            key.write(head);
            value.write(head);
        }
        let (mut lacking, mut offset) = (VecDeque::new(), 0);
        for &Entry { name, format, shape } in entries {
            if shape.contains(&0) || !shape.last().unwrap_or(&1).is_multiple_of(format.block) {
                return Err(io::Error::other(format!("{name} cannot be {format:?}{shape:?}")));
            }
            name.to_owned().write(head);
            (shape.len() as u32).write(head);
            shape.iter().rev().for_each(|&size| (size as u64).write(head));
            format.id.write(head);
            (offset as u64).write(head);
            let size = format.size_of(shape.iter().product());
            lacking.push_back(size);
            offset += size.next_multiple_of(alignment);
        }
        let mut writer = Self { out, alignment, position: 0, lacking };
        writer.put(head)?;
        writer.pad()?;
        Ok(writer)
    }

    /// Writes the next bytes of the first unfinished tensor.
    pub fn append(&mut self, data: &[u8]) -> io::Result<()> {
        let Some(lacking) = self.lacking.pop_front().and_then(|n| n.checked_sub(data.len())) else {
            return Err(io::Error::other("more data than the tensor holds"));
        };
        self.put(data)?;
        if lacking == 0 {
            return self.pad();
        }
        self.lacking.push_front(lacking);
        Ok(())
    }

    /// Checks that every tensor is whole, flushes the output and returns it.
    pub fn finish(mut self) -> io::Result<W> {
        if !self.lacking.is_empty() {
            return Err(io::Error::other("less data than the tensors hold"));
        }
        self.out.flush()?;
        Ok(self.out)
    }

    fn put(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.position += bytes.len();
        self.out.write_all(bytes)
    }

    fn pad(&mut self) -> io::Result<()> {
        self.put(&vec![0; self.position.next_multiple_of(self.alignment) - self.position])
    }
}
