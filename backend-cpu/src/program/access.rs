//! Loads and stores. Past a buffer's memory, a load gives zero and a store does nothing.

use bytemuck::{Pod, cast, cast_slice};
use whipcrack_core::expr::Type;
use whipcrack_core::graph::Element;
use whipcrack_core::packing::UNIT;

use super::execute::Values;
use super::{Address, RUN, Run, Store};
use crate::memory::{Region, View};
use crate::simd::math::clamp_to_f16;
use crate::simd::{Floats, LANES, Simd, Words, lanes};
use crate::{cache, q8};

#[inline(always)]
pub fn load(
    simd: impl Simd,
    view: &View,
    values: Values,
    address: Address,
    out: &mut [Words],
    len: usize,
) {
    if view.element == Element::F16 {
        let mut bits = [[0; LANES]; RUN / LANES];
        read(&view.region, values, address, &mut bits.as_flattened_mut()[..len]);
        for (out, bits) in out.iter_mut().zip(bits) {
            *out = cast(simd.widen(bits));
        }
    } else {
        let out = &mut out.as_flattened_mut()[..len];
        read(&view.region, values, address, out);
        if view.element.ty() == Type::Bool {
            out.iter_mut().for_each(|word| *word = u32::from(*word != 0));
        }
    }
}

#[inline(always)]
pub fn store(simd: impl Simd, store: &Store, values: Values, run: Run) {
    let value = values.get(store.value);
    match store.view.element {
        Element::Word(_) => write(store, values, &value.as_flattened()[..run.len]),
        Element::F16 => {
            let mut bits = [[0; LANES]; RUN / LANES];
            for (bits, x) in bits.iter_mut().zip(cast_slice::<_, Floats>(value)) {
                *bits = simd.narrow(lanes(|i| clamp_to_f16(x[i])));
            }
            write(store, values, &bits.as_flattened()[..run.len]);
        }
        Element::Blocks(_) => {
            let (Address::From(start) | Address::Each(start)) = store.address;
            cache::store(simd, &store.view, values.get(start)[0][0] as usize, cast_slice(value));
        }
        Element::Q8 => {
            let (rows, first) = q8::band(&store.view, run.counts, run.row);
            for (unit, x) in (run.col / UNIT..).zip(cast_slice::<_, Floats>(value).as_chunks().0) {
                let at = first + unit * rows.len() + run.row - rows.start;
                store.view.region.put(at, &[q8::Unit::quantize(simd, x)]);
            }
        }
    }
}

#[inline(always)]
fn read<T: Pod>(region: &Region, values: Values, address: Address, out: &mut [T]) {
    let element = |at: u32| region.get(at as usize, 1).map_or(T::zeroed(), |found| found[0]);
    match address {
        Address::From(start) => {
            let start = values.get(start)[0][0];
            match region.get(start as usize, out.len()) {
                Some(all) => out.copy_from_slice(all),
                None => out
                    .iter_mut()
                    .zip(0..)
                    .for_each(|(out, i)| *out = element(start.wrapping_add(i))),
            }
        }
        Address::Each(indices) => {
            let indices = values.get(indices).as_flattened();
            out.iter_mut().zip(indices).for_each(|(out, &at)| *out = element(at));
        }
    }
}

#[inline(always)]
fn write<T: Pod>(store: &Store, values: Values, elements: &[T]) {
    let (region, when) = (&*store.view.region, values.get(store.when).as_flattened());
    let (Address::From(indices) | Address::Each(indices)) = store.address;
    let indices = values.get(indices).as_flattened();
    match (store.address, when.iter().fold(1, |all, when| all & when)) {
        (Address::From(_), 1) if region.put(indices[0] as usize, elements).is_some() => {}
        (Address::Each(_), 1) => {
            for (&at, &element) in indices.iter().zip(elements) {
                region.put(at as usize, &[element]);
            }
        }
        (address, _) => {
            for (i, (&element, &when)) in elements.iter().zip(when.iter().cycle()).enumerate() {
                let at = match address {
                    Address::From(_) => indices[0].wrapping_add(i as u32),
                    Address::Each(_) => indices[i],
                };
                if when != 0 {
                    region.put(at as usize, &[element]);
                }
            }
        }
    }
}
