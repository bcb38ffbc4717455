//! The driver's own allocators as a backend: a CUDA pool, or plain allocations.

use std::{ffi::c_int, mem};

use rustc_hash::FxHashMap;
use tranche_heap::{ALIGNMENT, Blocking, Label, Request, Timeout, Usage};

use super::interface::{AllocRequest, BackendControl, LastFence};
use crate::{
    config::BackendKind,
    cuda::{self, Context, Fence, call, get, memory, pointer, sys, to_usize},
    error::{Error, Result, Status},
    streams::{self, ANY, LEGACY, PER_THREAD, WATCHED},
};

const DRIVER_ALIGNMENT: u64 = 256;

struct Block {
    /// The address that CUDA gave, which lies before the block if that had to be aligned.
    base: u64,
    size: u64,
    /// The stream that it was allocated for, while that handle is sure to mean the same stream.
    home: Option<usize>,
    label: Label,
    /// Whether another stream than the one that frees it may be using it.
    has_stream_uses: bool,
    /// Whether it is a node of a graph, which CUDA itself looks after.
    is_graph_node: bool,
    /// The graphs that must be gone before it is.
    graphs: Vec<Fence>,
}

impl Block {
    fn are_graphs_gone(&self) -> bool {
        self.graphs
            .iter()
            .all(|graph| graph.has_passed(Blocking::Forbidden))
    }
}

pub struct DriverBackend {
    device: c_int,
    context: Context,
    /// None for plain allocations.
    cuda_pool: Option<usize>,
    /// Whether the CUDA pool is ours to trim.
    owns_cuda_pool: bool,
    blocks: FxHashMap<u64, Block>,
    /// Freed blocks that wait for a graph to go, or for a capture to end.
    deferred_frees: Vec<Block>,
    usage: Usage,
}

impl DriverBackend {
    pub fn start(device: c_int, context: Context, kind: BackendKind) -> Result<Self> {
        Ok(Self {
            device,
            context,
            cuda_pool: cuda_pool_for(device, kind)?,
            owns_cuda_pool: kind == BackendKind::NewPool,
            blocks: FxHashMap::default(),
            deferred_frees: Vec::new(),
            usage: Usage::default(),
        })
    }

    pub fn alloc(&mut self, request: AllocRequest) -> Result<u64> {
        let Request {
            size,
            alignment,
            label,
            ..
        } = request.block;
        let stream = request.stream;
        self.usage.check_limit(size, label)?;
        let reserved = self.blocks.try_reserve(1);
        reserved.map_err(|_| Error::OutOfHostMemory)?;
        let capture = streams::capture_of(stream)?;
        let context = self.context_for(stream);
        let _entered = context.enter_primary(self.device)?;
        self.free_deferred()?;

        // The driver documents less than `ALIGNMENT`, though it gives as much.
        let alignment = if alignment == ALIGNMENT {
            DRIVER_ALIGNMENT
        } else {
            alignment
        };
        let padded_size = size + alignment - DRIVER_ALIGNMENT;
        let idle = self.usage.held.saturating_sub(self.usage.live);
        let headroom = self.usage.headroom;
        if headroom > 0 && memory::available()? + idle < padded_size + headroom {
            return Err(Error::OutOfMemory);
        }
        let mut graphs = Vec::new();
        if let Some(capture) = capture
            && self.cuda_pool.is_none()
        {
            graphs.push(Fence::behind_graph(capture.graph)?);
        }
        let base = self.alloc_from_driver(to_usize(padded_size), stream)?;

        let handle_lasts =
            (stream <= LEGACY && context == self.context) || WATCHED.lock().contains_key(&stream);
        let block = Block {
            base,
            size,
            home: handle_lasts.then_some(stream),
            label,
            has_stream_uses: false,
            is_graph_node: capture.is_some() && self.cuda_pool.is_some(),
            graphs,
        };
        let address = base.next_multiple_of(alignment);
        self.blocks.insert(address, block);
        self.usage.record_alloc(size, label);
        self.update_held();
        Ok(address)
    }

    pub fn free(&mut self, address: u64, stream: Option<usize>) -> Result<(u64, Label)> {
        let home = self.block(address)?.home;
        let context = stream.map_or(self.context, |stream| self.context_for(stream));
        let stream = stream.or(home).unwrap_or(ANY);
        let capture = streams::capture_of(stream)?;
        let _entered = context.enter_primary(self.device)?;
        let Some(mut block) = self.blocks.remove(&address) else {
            return Err(Error::NotABlock(address));
        };
        let Block { size, label, .. } = block;
        self.usage.record_free(size, label);
        let is_stream_ordered = self.cuda_pool.is_some() && stream != ANY && !block.has_stream_uses;
        if is_stream_ordered && (capture.is_none() || block.is_graph_node) {
            // SAFETY: the block is CUDA's and live, and the stream is the caller's or is watched.
            unsafe { call!(cuMemFreeAsync(block.base, pointer(stream))) }?;
        } else {
            if let Some(capture) = capture {
                block.graphs.push(Fence::behind_graph(capture.graph)?);
            }
            self.deferred_frees.push(block);
            self.free_deferred()?;
        }
        self.update_held();
        Ok((size, label))
    }

    /// CUDA's own IPC handle for a live block, which only a whole plain allocation has.
    pub fn ipc_handle(&self, address: u64) -> Result<sys::CUipcMemHandle> {
        let block = self.block(address)?;
        if self.cuda_pool.is_some() {
            return Err(Status::Unsupported.with_message(
                "a block from a CUDA pool cannot be shared with another process; use the backend \
                 virtual or plain",
            ));
        }
        if block.base != address {
            return Err(Status::Unsupported.with_message(
                "with the backend plain, a block that was moved to align it cannot be shared with \
                 another process; use the backend virtual, or the default alignment",
            ));
        }
        let _entered = self.context.enter()?;
        // SAFETY: it takes only a place for its result.
        unsafe { get!(cuIpcGetMemHandle(address)) }
    }

    fn block(&self, address: u64) -> Result<&Block> {
        self.blocks.get(&address).ok_or(Error::NotABlock(address))
    }

    fn alloc_from_driver(&self, size: usize, stream: usize) -> Result<u64> {
        let Some(cuda_pool) = self.cuda_pool else {
            // SAFETY: it takes only a place for its result.
            return unsafe { get!(cuMemAlloc_v2(size)) };
        };
        // SAFETY: the stream is the caller's or a default one, and the CUDA pool lasts as long as
        // the process.
        let alloc_on = |stream| unsafe {
            get!(cuMemAllocFromPoolAsync(
                size,
                pointer(cuda_pool),
                pointer(stream)
            ))
        };
        if stream != ANY {
            return alloc_on(stream);
        }
        // A block is ready on every stream only once its allocation has been waited for.
        let base = alloc_on(PER_THREAD)?;
        // SAFETY: every thread has this stream.
        unsafe { call!(cuStreamSynchronize(pointer(PER_THREAD))) }?;
        Ok(base)
    }

    /// The context in which the default streams mean what they do to the caller.
    fn context_for(&self, stream: usize) -> Context {
        if stream <= PER_THREAD
            && self.cuda_pool.is_some()
            && let Some(current) = Context::current()
            && (current == self.context || current.device() == Ok(self.device))
        {
            return current;
        }
        self.context
    }

    fn free_deferred(&mut self) -> Result<()> {
        if streams::is_any_capturing() || !self.deferred_frees.iter().any(Block::are_graphs_gone) {
            return Ok(());
        }
        self.context.synchronize()?;
        let (due, waiting): (Vec<_>, Vec<_>) = mem::take(&mut self.deferred_frees)
            .into_iter()
            .partition(Block::are_graphs_gone);
        self.deferred_frees = waiting;
        for block in due {
            // SAFETY: the block is CUDA's, and no work uses it any more.
            unsafe { call!(cuMemFree_v2(block.base)) }?;
        }
        Ok(())
    }

    fn own_cuda_pool(&self) -> Option<usize> {
        self.cuda_pool.filter(|_| self.owns_cuda_pool)
    }

    /// What is idle in somebody else's CUDA pool is not counted as held.
    fn update_held(&mut self) {
        let mut reserved: u64 = 0;
        if let Some(cuda_pool) = self.own_cuda_pool() {
            // SAFETY: this attribute is 64 bits.
            let _ = unsafe {
                call!(cuMemPoolGetAttribute(
                    pointer(cuda_pool),
                    sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT,
                    (&raw mut reserved).cast()
                ))
            };
        }
        let deferred: u64 = self.deferred_frees.iter().map(|block| block.size).sum();
        self.usage
            .set_held(reserved.max(self.usage.live + deferred));
    }
}

/// The CUDA pool that a kind of backend allocates from, if it has one.
fn cuda_pool_for(device: c_int, kind: BackendKind) -> Result<Option<usize>> {
    let feature = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED;
    let cuda_pool = match kind {
        BackendKind::Plain => return Ok(None),
        _ if !cuda::supports(device, feature) => {
            return Err(Status::Unsupported.with_message("the card has no CUDA memory pools"));
        }
        BackendKind::DefaultPool => {
            // SAFETY: it takes only a place for its result.
            unsafe { get!(cuDeviceGetDefaultMemPool(device)) }?.expose_provenance()
        }
        BackendKind::CurrentPool => {
            // SAFETY: it takes only a place for its result.
            unsafe { get!(cuDeviceGetMemPool(device)) }?.expose_provenance()
        }
        BackendKind::GivenPool(cuda_pool) => cuda_pool,
        BackendKind::NewPool | BackendKind::Virtual => memory::create_cuda_pool(device)?,
    };
    Ok(Some(cuda_pool))
}

impl BackendControl for DriverBackend {
    fn usage(&mut self) -> &mut Usage {
        &mut self.usage
    }

    fn record_stream(&mut self, address: u64, stream: usize) -> Result<()> {
        let Some(block) = self.blocks.get_mut(&address) else {
            return Err(Error::NotABlock(address));
        };
        block.has_stream_uses = true;
        if let Some(capture) = streams::capture_of(stream)? {
            block.graphs.push(Fence::behind_graph(capture.graph)?);
        }
        Ok(())
    }

    fn describe(&self, address: u64) -> Result<(u64, Label)> {
        let block = self.block(address)?;
        Ok((block.size, block.label))
    }

    fn each_block(&self, visit: &mut dyn FnMut(u64, u64, Label)) {
        for (address, block) in &self.blocks {
            visit(*address, block.size, block.label);
        }
    }

    fn trim(&mut self, _: Timeout) -> Result<bool> {
        let _entered = self.context.enter_primary(self.device)?;
        self.free_deferred()?;
        if let Some(cuda_pool) = self.own_cuda_pool()
            && self.usage.held > self.usage.live
            && !streams::is_any_capturing()
        {
            // CUDA trims only what it has been seen to finish with.
            self.context.synchronize()?;
            // SAFETY: the CUDA pool is ours.
            unsafe { call!(cuMemPoolTrimTo(pointer(cuda_pool), 0)) }?;
        }
        self.update_held();
        Ok(false)
    }

    fn defragment(&mut self) -> Result<()> {
        self.trim(Timeout::Never).map(drop)
    }

    fn enable_peer_access(&mut self, peer: c_int) -> Result<()> {
        const ALREADY_ENABLED: u32 = sys::CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED as u32;
        if let Some(cuda_pool) = self.cuda_pool {
            let _entered = self.context.enter_primary(self.device)?;
            let access = memory::read_write_access(peer);
            // SAFETY: the list has one entry.
            return unsafe { call!(cuMemPoolSetAccess(pointer(cuda_pool), &access, 1)) };
        }
        let _entered = Context::retain_primary(peer)?.enter()?;
        // SAFETY: we have retained the context.
        match unsafe { call!(cuCtxEnablePeerAccess(pointer(self.context.0), 0)) } {
            Err(Error::Cuda(_, ALREADY_ENABLED)) => Ok(()),
            result => result,
        }
    }

    fn forget_stream(&mut self, stream: usize, _: LastFence) {
        for block in self.blocks.values_mut() {
            if block.home == Some(stream) {
                block.home = None;
            }
        }
    }

    fn forget_context(&mut self, context: Context) {
        for block in self.blocks.values_mut() {
            block.home = None;
        }
        // Plain allocations go with their context, and CUDA will give their addresses out again.
        if context == self.context && self.cuda_pool.is_none() {
            for (_, block) in self.blocks.drain() {
                self.usage.record_free(block.size, block.label);
            }
            self.deferred_frees.clear();
            self.update_held();
        }
    }
}
