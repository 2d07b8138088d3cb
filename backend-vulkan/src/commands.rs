//! Recording and submitting command buffers.
//!
//! Vulkan's rule that objects outlive the work that uses them is kept by order of fields: owners
//! declare a [`Fence`], which waits when it is dropped, before what its submissions use.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ash::vk::{self, AccessFlags as Access, PipelineStageFlags as Stage};
use whipcrack_core::backend::{Error, Kind};
use whipcrack_shaders::Pushed;

use crate::Checked;
use crate::buffer::Buffer;
use crate::gpu::{Gpu, Owned};
use crate::pace::Piece;
use crate::pipeline::Pipeline;

/// How long the host polls a card's fence before it sleeps. An integrated GPU needs the power itself.
const POLLING: Duration = Duration::from_millis(500);

/// A command buffer with a pool of its own.
pub(crate) struct Commands {
    pool: Owned<vk::CommandPool>,
    raw: vk::CommandBuffer,
}

impl Commands {
    /// Records commands that see all earlier work, and whose copies the host sees afterwards.
    pub fn record(gpu: &Arc<Gpu>, record: impl FnOnce(&mut Recorder)) -> Result<Self, Error> {
        let info =
            vk::CommandPoolCreateInfo::default().queue_family_index(gpu.adapter.queue_family);
        // SAFETY: the family is the device's.
        let pool = gpu.own(unsafe { gpu.raw.create_command_pool(&info, None) })?;
        let info =
            vk::CommandBufferAllocateInfo::default().command_pool(*pool).command_buffer_count(1);
        // SAFETY: nothing else has the pool.
        let raw = unsafe { gpu.raw.allocate_command_buffers(&info) }.checked()?[0];
        let mut commands = Self { pool, raw };
        commands.record_again(record)?;
        Ok(commands)
    }

    /// Replaces the commands, which must not be running.
    pub fn record_again(&mut self, record: impl FnOnce(&mut Recorder)) -> Result<(), Error> {
        let mut recorder = Recorder { device: &self.pool.gpu.raw, raw: self.raw };
        // SAFETY: the buffer is borrowed exclusively and is not pending.
        unsafe {
            recorder.device.reset_command_pool(*self.pool, Default::default()).checked()?;
            recorder.device.begin_command_buffer(self.raw, &Default::default()).checked()?;
        }
        recorder.full_barrier();
        record(&mut recorder);
        recorder
            .barrier((Stage::TRANSFER, Access::TRANSFER_WRITE), (Stage::HOST, Access::HOST_READ));
        // SAFETY: the buffer is recording.
        unsafe { recorder.device.end_command_buffer(self.raw) }.checked()
    }
}

/// A command buffer that is recording, which with the bounds checked below makes its calls safe.
pub(crate) struct Recorder<'a> {
    device: &'a ash::Device,
    raw: vk::CommandBuffer,
}

impl Recorder<'_> {
    /// Makes later dispatches wait for earlier ones.
    pub fn compute_barrier(&mut self) {
        let access = Access::SHADER_READ | Access::SHADER_WRITE;
        self.barrier(
            (Stage::COMPUTE_SHADER, Access::SHADER_WRITE),
            (Stage::COMPUTE_SHADER, access),
        );
    }

    /// Makes later dispatches and transfers wait for earlier ones.
    pub fn full_barrier(&mut self) {
        let stages = Stage::COMPUTE_SHADER | Stage::TRANSFER;
        self.barrier(
            (stages, Access::MEMORY_WRITE),
            (stages, Access::MEMORY_READ | Access::MEMORY_WRITE),
        );
    }

    fn barrier(&mut self, before: (Stage, Access), after: (Stage, Access)) {
        let memory =
            [vk::MemoryBarrier::default().src_access_mask(before.1).dst_access_mask(after.1)];
        // SAFETY: see `Recorder`.
        unsafe {
            self.device.cmd_pipeline_barrier(
                self.raw,
                before.0,
                after.0,
                Default::default(),
                &memory,
                &[],
                &[],
            )
        };
    }

    pub fn dispatch(
        &mut self,
        pipeline: &Pipeline,
        set: vk::DescriptorSet,
        rows: usize,
        piece: Piece,
    ) {
        let point = vk::PipelineBindPoint::COMPUTE;
        let [[left, top, front], [x, y, z]] =
            [piece.first, piece.groups].map(|axes| axes.map(|n| n as u32));
        let pushed: Pushed = [left, top, front, rows as u32];
        // SAFETY: see `Recorder`. The set was made for the pipeline, and loading checked the grid.
        unsafe {
            self.device.cmd_bind_pipeline(self.raw, point, *pipeline.raw);
            self.device.cmd_bind_descriptor_sets(self.raw, point, *pipeline.layout, 0, &[set], &[]);
            self.device.cmd_push_constants(
                self.raw,
                *pipeline.layout,
                vk::ShaderStageFlags::COMPUTE,
                0,
                bytemuck::bytes_of(&pushed),
            );
            self.device.cmd_dispatch(self.raw, x, y, z);
        }
    }

    pub fn copy(&mut self, from: (&Buffer, usize), to: (&Buffer, usize), bytes: usize) {
        assert!(bytes > 0 && from.1 + bytes <= from.0.bytes && to.1 + bytes <= to.0.bytes);
        let region = vk::BufferCopy {
            src_offset: from.1 as u64,
            dst_offset: to.1 as u64,
            size: bytes as u64,
        };
        // SAFETY: see `Recorder`.
        unsafe { self.device.cmd_copy_buffer(self.raw, *from.0.raw, *to.0.raw, &[region]) };
    }

    /// Writes words that travel in the command buffer itself.
    pub fn update(&mut self, buffer: &Buffer, offset: usize, words: &[u32]) {
        const MAX_WORDS: usize = 1 << 14;
        assert!(4 * (offset + words.len()) <= buffer.bytes);
        for (offset, words) in (offset..).step_by(MAX_WORDS).zip(words.chunks(MAX_WORDS)) {
            // SAFETY: see `Recorder`.
            unsafe {
                self.device.cmd_update_buffer(
                    self.raw,
                    *buffer.raw,
                    4 * offset as u64,
                    bytemuck::cast_slice(words),
                )
            };
        }
    }

    pub fn fill(&mut self, buffer: &Buffer, word: u32) {
        // SAFETY: see `Recorder`.
        unsafe { self.device.cmd_fill_buffer(self.raw, *buffer.raw, 0, vk::WHOLE_SIZE, word) };
    }

    /// Notes the time at which all earlier commands have finished.
    pub fn timestamp(&mut self, clock: &Clock, index: usize) {
        assert!(index < clock.len);
        // SAFETY: see `Recorder`.
        unsafe {
            if index == 0 {
                self.device.cmd_reset_query_pool(self.raw, *clock.pool, 0, clock.len as u32);
            }
            self.device.cmd_write_timestamp(
                self.raw,
                Stage::BOTTOM_OF_PIPE,
                *clock.pool,
                index as u32,
            );
        }
    }
}

/// One run of submissions at a time, and the wait for it.
pub(crate) struct Fence {
    raw: Owned<vk::Fence>,
    pending: bool,
}

impl Fence {
    pub fn new(gpu: &Arc<Gpu>) -> Result<Self, Error> {
        // SAFETY: the description is valid.
        let raw = gpu.own(unsafe { gpu.raw.create_fence(&Default::default(), None) })?;
        Ok(Self { raw, pending: false })
    }

    pub fn submit(&mut self, commands: &Commands) -> Result<(), Error> {
        self.submit_parts(None, std::slice::from_ref(commands))
    }

    /// Submits each part on its own, and a preface with the first.
    pub fn submit_parts(
        &mut self,
        mut preface: Option<&Commands>,
        parts: &[Commands],
    ) -> Result<(), Error> {
        self.wait()?;
        for (index, part) in parts.iter().enumerate() {
            let buffers = Vec::from_iter(preface.take().into_iter().chain([part]).map(|c| c.raw));
            let last = index + 1 == parts.len();
            // SAFETY: the fence is unsignalled, so the buffers that it guards are not pending.
            unsafe {
                self.raw.gpu.submit(&buffers, if last { *self.raw } else { vk::Fence::null() })
            }?;
            self.pending = last;
        }
        Ok(())
    }

    pub fn wait(&mut self) -> Result<(), Error> {
        if std::mem::take(&mut self.pending) {
            let (device, start) = (&self.raw.gpu.raw, Instant::now());
            let polls = self.raw.gpu.adapter.facts.kind == Kind::Discrete;
            // SAFETY: the fence was submitted. Any failure is met again below.
            let is_running = || unsafe { device.get_fence_status(*self.raw) } == Ok(false);
            while polls && is_running() && start.elapsed() < POLLING {
                std::hint::spin_loop();
            }
            // SAFETY: the fence was submitted, and is reset only once it is signalled.
            unsafe {
                device
                    .wait_for_fences(&[*self.raw], true, u64::MAX)
                    .and_then(|()| device.reset_fences(&[*self.raw]))
            }
            .checked()
            // The fence and its buffers are now in no known state, so nothing may be submitted again.
            .inspect_err(|_| _ = self.raw.gpu.lose())?;
        }
        Ok(())
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        // A lost device has stopped using our objects too.
        _ = self.wait();
    }
}

/// Room for timestamps.
pub(crate) struct Clock {
    pool: Owned<vk::QueryPool>,
    len: usize,
}

impl Clock {
    pub fn new(gpu: &Arc<Gpu>, len: usize) -> Result<Self, Error> {
        let info = vk::QueryPoolCreateInfo::default()
            .query_type(vk::QueryType::TIMESTAMP)
            .query_count(len as u32);
        // SAFETY: the description is valid.
        Ok(Self { pool: gpu.own(unsafe { gpu.raw.create_query_pool(&info, None) })?, len })
    }

    /// The time from each timestamp to the next, once all are written.
    pub fn intervals(&self) -> Result<Vec<Duration>, Error> {
        let (bits, tick) = self.pool.gpu.adapter.timestamps;
        let mut ticks = vec![0_u64; self.len];
        // SAFETY: there is a 64-bit result for each query.
        unsafe {
            self.pool.gpu.raw.get_query_pool_results(
                *self.pool,
                0,
                &mut ticks,
                vk::QueryResultFlags::TYPE_64,
            )
        }
        .checked()?;
        let interval = |pair: &[u64]| {
            let ticks = pair[1].wrapping_sub(pair[0]) & u64::MAX >> (64 - bits);
            Duration::from_nanos((ticks as f64 * f64::from(tick)) as u64)
        };
        Ok(ticks.windows(2).map(interval).collect())
    }
}
