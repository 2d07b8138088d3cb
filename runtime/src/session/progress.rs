//! Loading a session while its caller watches.

use std::sync::mpsc;
use std::{panic, thread};

use whipcrack_core::plan::{Home, Memory};

use super::Session;
use crate::{Blueprint, Error};

impl Session {
    /// [`Session::load`], telling `progress` how many bytes of weights are on the device and how
    /// many there are. It is called on this thread, first with none and last with all.
    pub fn load_watched(
        blueprint: Blueprint,
        mut progress: impl FnMut(u64, u64),
    ) -> Result<Self, Error> {
        let bytes = |home: &Home| match home {
            Home::Constant(tensor) | Home::Packed(tensor, _) | Home::Pinned(tensor, _) => {
                tensor.data.len() as u64
            }
            Home::Scratch(_) | Home::Tiles(..) | Home::State(_) | Home::Staged(..) => 0,
        };
        let total = Memory::of(&blueprint.plans).0.values().map(|(_, home)| bytes(home)).sum();
        let (sender, receiver) = mpsc::channel();
        let executor = thread::scope(|scope| {
            let blueprint = &blueprint;
            let load = move || blueprint.load(&|home| _ = sender.send(bytes(home)));
            let (loader, mut done) = (scope.spawn(load), 0);
            progress(done, total);
            for more in receiver.into_iter().filter(|&more| more > 0) {
                done += more;
                // Kernels may still be compiling when the last byte is in.
                if done < total {
                    progress(done, total);
                }
            }
            loader.join().unwrap_or_else(|cause| panic::resume_unwind(cause))
        })?;
        Self::loaded(blueprint, executor).inspect(|_| progress(total, total))
    }
}
