//! The reference's values: dense tensors of 32-bit words.

use std::sync::Arc;

use bytemuck::cast_slice;
use whipcrack_core::expr::Type;
use whipcrack_core::tensor::Tensor;

/// A tensor in row-major order, cheaply cloned.
#[derive(Clone)]
pub struct Array {
    pub ty: Type,
    pub lens: Vec<usize>,
    /// May be longer than the tensor, as state is sized for the largest batch.
    words: Arc<Vec<u32>>,
}

impl Array {
    pub fn new(ty: Type, lens: Vec<usize>, words: Vec<u32>) -> Self {
        Self::shared(ty, lens, Arc::new(words))
    }

    pub fn shared(ty: Type, lens: Vec<usize>, words: Arc<Vec<u32>>) -> Self {
        Self { ty, lens, words }
    }

    pub fn decoded(tensor: &Tensor) -> Self {
        Self::new(Type::F32, tensor.shape.clone(), cast_slice(&tensor.to_f32()).to_vec())
    }

    pub fn words(&self) -> &[u32] {
        &self.words[..self.lens.iter().product()]
    }

    pub fn floats(&self) -> &[f32] {
        cast_slice(self.words())
    }

    /// The length of the last axis.
    pub fn width(&self) -> usize {
        self.lens[self.lens.len() - 1]
    }

    /// The distance between neighbours along an axis.
    pub fn stride(&self, axis: usize) -> usize {
        self.lens[axis + 1..].iter().product()
    }

    /// The elements met by a walk from `start` along axes, each a length and a stride.
    pub fn walk(&self, start: usize, axes: impl Iterator<Item = (usize, usize)>) -> Vec<u32> {
        let places = axes.fold(vec![start], |places, (len, stride)| {
            places.iter().flat_map(|at| (0..len).map(move |i| at + i * stride)).collect()
        });
        places.into_iter().map(|at| self.words[at]).collect()
    }

    /// The elements when stretched to `lens` by NumPy's rules.
    pub fn broadcast(&self, lens: &[usize]) -> Vec<u32> {
        let stride = |axis: usize| match (axis + self.lens.len()).checked_sub(lens.len()) {
            Some(own) if self.lens[own] == lens[axis] => self.stride(own),
            _ => 0,
        };
        self.walk(0, (0..lens.len()).map(|axis| (lens[axis], stride(axis))))
    }
}
