//! CUDA's own allocators: a stream-ordered pool, or plain allocations.

use std::{ffi::c_int, mem};

use rustc_hash::FxHashMap;

use super::{AllocRequest, BackendControl, BackendKind};
use crate::{
    cuda::{
        self, Context, call,
        fence::Fence,
        get, handle,
        sys::{self, CUresult},
        word,
    },
    error::{Error, Result, Status},
    pool::{ALIGNMENT, Patience},
    streams::{self, ANY, LEGACY, PER_THREAD, WATCHED},
    usage::Usage,
};

struct Block {
    /// What CUDA gave, which lies before the block if that had to be aligned.
    base: u64,
    size: u64,
    /// The stream that took it, while that handle is sure to mean the same stream.
    home: Option<usize>,
    for_any: bool,
    /// Whether another stream than the one that frees it may be using it.
    travelled: bool,
    /// Whether it is a node of a graph, which CUDA itself looks after.
    in_graph: bool,
    /// The graphs that must be gone before it is.
    graphs: Vec<Fence>,
}

pub struct DriverBackend {
    device: c_int,
    context: Context,
    /// None for plain allocations.
    pool: Option<usize>,
    /// Whether the pool is ours to trim.
    owned: bool,
    blocks: FxHashMap<u64, Block>,
    /// Freed blocks that wait for a graph to go, or for a capture to end.
    deferred: Vec<Block>,
    usage: Usage,
}

impl DriverBackend {
    pub fn start(device: c_int, context: Context, choice: BackendKind) -> Result<Self> {
        let feature = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED;
        // SAFETY: these take only places for their results.
        let pool = unsafe {
            match choice {
                BackendKind::Plain => None,
                _ if !cuda::supports(device, feature) => {
                    return Err(Status::Unsupported.because("the card has no stream-ordered pools"));
                }
                BackendKind::DefaultPool => {
                    Some(get!(cuDeviceGetDefaultMemPool(device))?.expose_provenance())
                }
                BackendKind::CurrentPool => {
                    Some(get!(cuDeviceGetMemPool(device))?.expose_provenance())
                }
                BackendKind::GivenPool(pool) => Some(pool),
                BackendKind::NewPool | BackendKind::Virtual => Some(cuda::new_pool(device)?),
            }
        };
        Ok(Self {
            device,
            context,
            pool,
            owned: choice == BackendKind::NewPool,
            blocks: FxHashMap::default(),
            deferred: Vec::new(),
            usage: Usage::default(),
        })
    }

    pub fn alloc(
        &mut self,
        AllocRequest {
            size,
            alignment,
            stream,
            ..
        }: AllocRequest,
    ) -> Result<u64> {
        self.usage.admit(size)?;
        let capture = streams::capture_of(stream)?;
        let context = self.context_for(stream);
        let _entered = context.enter_primary(self.device)?;
        self.free_deferred()?;
        let padded = size + alignment - ALIGNMENT;
        let idle = self.usage.held.saturating_sub(self.usage.live);
        if self.usage.headroom > 0 && cuda::available()? + idle < padded + self.usage.headroom {
            return Err(Error::OutOfMemory);
        }
        let graph = capture
            .filter(|_| self.pool.is_none())
            .map(|it| Fence::behind_graph(it.graph));
        let graphs = graph.transpose()?.into_iter().collect();
        // SAFETY: the caller has brought the stream, and the pool lasts as long as the process.
        let base = unsafe {
            match (self.pool, stream) {
                (None, _) => get!(cuMemAlloc_v2(word(padded)))?,
                (Some(pool), ANY) => {
                    let base = get!(cuMemAllocFromPoolAsync(
                        word(padded),
                        handle(pool),
                        handle(PER_THREAD)
                    ))?;
                    call!(cuStreamSynchronize(handle(PER_THREAD))).map(|()| base)?
                }
                (Some(pool), _) => get!(cuMemAllocFromPoolAsync(
                    word(padded),
                    handle(pool),
                    handle(stream)
                ))?,
            }
        };
        let lasts =
            (stream <= LEGACY && context == self.context) || WATCHED.lock().contains_key(&stream);
        let (home, in_graph) = (
            lasts.then_some(stream),
            capture.is_some() && self.pool.is_some(),
        );
        let address = base.next_multiple_of(alignment);
        self.blocks.insert(
            address,
            Block {
                base,
                size,
                home,
                for_any: stream == ANY,
                travelled: false,
                in_graph,
                graphs,
            },
        );
        self.usage.took(size);
        self.measure();
        Ok(address)
    }

    pub fn free(&mut self, address: u64, stream: Option<usize>) -> Result<u64> {
        let home = self
            .blocks
            .get(&address)
            .ok_or(Error::NotABlock(address))?
            .home;
        let context = stream.map_or(self.context, |stream| self.context_for(stream));
        let stream = stream.or(home).unwrap_or(ANY);
        let capture = streams::capture_of(stream)?;
        let _entered = context.enter_primary(self.device)?;
        let mut block = self
            .blocks
            .remove(&address)
            .ok_or(Error::NotABlock(address))?;
        let size = block.size;
        self.usage.gave_back(size);
        let ordered = self.pool.is_some() && stream != ANY && !block.travelled;
        if ordered && (capture.is_none() || block.in_graph) {
            // SAFETY: the block is CUDA's and live, and the stream is the caller's or is watched.
            unsafe { call!(cuMemFreeAsync(block.base, handle(stream))) }?;
        } else {
            block.graphs.extend(
                capture
                    .map(|it| Fence::behind_graph(it.graph))
                    .transpose()?,
            );
            self.deferred.push(block);
            self.free_deferred()?;
        }
        self.measure();
        Ok(size)
    }

    /// The start of the plain allocation that a live block lies in.
    pub fn plain_base(&self, address: u64) -> Result<u64> {
        let block = self.blocks.get(&address).ok_or(Error::NotABlock(address))?;
        self.pool.map_or(Ok(block.base), |_| {
            Err(Status::Unsupported.because("a block from one of CUDA's pools cannot be shared; use the backend virtual or plain"))
        })
    }

    /// The context in which the default streams mean what they do to the caller.
    fn context_for(&self, stream: usize) -> Context {
        let on_this_card =
            |context: &Context| *context == self.context || context.device() == Ok(self.device);
        let current = (stream <= PER_THREAD && self.pool.is_some())
            .then(Context::current)
            .flatten();
        current.filter(on_this_card).unwrap_or(self.context)
    }

    fn free_deferred(&mut self) -> Result<()> {
        let is_due = |block: &Block| block.graphs.iter().all(|graph| graph.has_passed(false));
        if streams::is_any_capturing() || !self.deferred.iter().any(is_due) {
            return Ok(());
        }
        self.context.synchronize()?;
        let due: Vec<_>;
        (due, self.deferred) = mem::take(&mut self.deferred).into_iter().partition(is_due);
        // SAFETY: the blocks are CUDA's, and no work uses them any more.
        due.iter()
            .try_for_each(|block| unsafe { call!(cuMemFree_v2(block.base)) })
    }

    /// What another's pool holds idle is not counted as ours.
    fn measure(&mut self) {
        let (mut held, reserved) = (
            0,
            sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT,
        );
        if let Some(pool) = self.pool.filter(|_| self.owned) {
            // SAFETY: this attribute is 64 bits.
            let _ = unsafe {
                call!(cuMemPoolGetAttribute(
                    handle(pool),
                    reserved,
                    (&raw mut held).cast()
                ))
            };
        }
        let deferred: u64 = self.deferred.iter().map(|block| block.size).sum();
        self.usage.hold(held.max(self.usage.live + deferred));
    }
}

impl BackendControl for DriverBackend {
    fn usage(&mut self) -> &mut Usage {
        &mut self.usage
    }

    fn record_use(&mut self, address: u64, stream: usize) -> Result<()> {
        let block = self
            .blocks
            .get_mut(&address)
            .ok_or(Error::NotABlock(address))?;
        block.travelled = true;
        let capture = streams::capture_of(stream)?;
        block.graphs.extend(
            capture
                .map(|it| Fence::behind_graph(it.graph))
                .transpose()?,
        );
        Ok(())
    }

    fn is_for_one_stream(&self, address: u64) -> Result<bool> {
        Ok(!self
            .blocks
            .get(&address)
            .ok_or(Error::NotABlock(address))?
            .for_any)
    }

    fn shrink(&mut self, _: Patience) -> Result<bool> {
        let _entered = self.context.enter_primary(self.device)?;
        self.free_deferred()?;
        let has_idle = self.usage.held > self.usage.live && !streams::is_any_capturing();
        if let Some(pool) = self.pool.filter(|_| self.owned && has_idle) {
            // CUDA trims only what it has been seen to finish with.
            self.context.synchronize()?;
            // SAFETY: the pool is ours.
            unsafe { call!(cuMemPoolTrimTo(handle(pool), 0)) }?;
        }
        self.measure();
        Ok(false)
    }

    fn defragment(&mut self) -> Result<()> {
        self.shrink(Patience::Endless).map(drop)
    }

    fn admit_peer(&mut self, peer: c_int) -> Result<()> {
        const ALREADY: u32 = CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED as u32;
        if let Some(pool) = self.pool {
            let _entered = self.context.enter_primary(self.device)?;
            // SAFETY: the list has one entry.
            return unsafe { call!(cuMemPoolSetAccess(handle(pool), &cuda::access(peer), 1)) };
        }
        let _entered = Context::primary(peer)?.enter()?;
        // SAFETY: we hold the context.
        match unsafe { call!(cuCtxEnablePeerAccess(handle(self.context.0), 0)) } {
            Err(Error::Cuda(_, ALREADY)) => Ok(()),
            result => result,
        }
    }

    fn forget_stream(&mut self, stream: usize, _: bool) {
        self.blocks
            .values_mut()
            .for_each(|block| _ = block.home.take_if(|home| *home == stream));
    }

    fn forget_context(&mut self, context: Context) {
        self.blocks.values_mut().for_each(|block| block.home = None);
        // Plain allocations go with their context, and CUDA will give their addresses out again.
        if context == self.context && self.pool.is_none() {
            self.blocks
                .drain()
                .for_each(|(_, block)| self.usage.gave_back(block.size));
            self.deferred.clear();
            self.measure();
        }
    }
}
