//! The backends that run on the processor.

mod reference;

pub use reference::Reference;
