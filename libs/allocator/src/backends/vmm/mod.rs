//! The pool as a backend. This file keeps a lane for each of CUDA's streams.

mod fast_path;
mod upstream;

use std::{ffi::c_int, ops::Range, os::fd::OwnedFd, time::Instant};

use rustc_hash::FxHashMap;

pub use self::fast_path::FastPath;
use self::{
    fast_path::key_of_id,
    upstream::{Stream, VmmUpstream},
};
use super::{AllocRequest, BackendControl};
use crate::{
    cuda::{
        Context,
        fence::Fence,
        get,
        pages::{Kind, Pages},
    },
    error::{Error, Result, Status},
    pool::{COARSE_PAGE, Lane, Patience, Pool, Upstream},
    streams::{self, ANY, LEGACY, WATCHED},
    usage::Usage,
};

/// Addresses cost nothing, and holes between live blocks use them up.
const ADDRESSES: u64 = 1 << 40;
/// How many lanes of streams that may be gone are kept, at least.
const UNWATCHED: usize = 128;

/// What tells apart the streams whose handles do not.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Key {
    Legacy(Option<Context>),
    Id(u64),
    Captured { capture: u64, stream: usize },
}

pub struct VmmBackend {
    pool: Pool<VmmUpstream>,
    /// By handle.
    watched: FxHashMap<usize, Lane>,
    others: FxHashMap<Key, Lane>,
    /// The length at which `others` is next weeded.
    crowded: usize,
}

impl VmmBackend {
    pub fn start(device: c_int, context: Context) -> Result<Self> {
        let kind = Kind::of(device)?;
        // SAFETY: it takes only a place for its result.
        let total = unsafe { get!(cuDeviceTotalMem_v2(device)) }? as u64;
        let least = (4 * total).next_multiple_of(2 * COARSE_PAGE);
        let pages = Pages::reserve(ADDRESSES.max(2 * least), device)
            .or_else(|_| Pages::reserve(least, device))
            .map_err(|_| {
                Status::Unsupported.because("the process may not reserve enough addresses")
            })?;
        let (start, size) = (pages.start, pages.size);
        let card = VmmUpstream {
            device,
            context,
            kind,
            pages,
            born: Instant::now(),
        };
        Ok(Self {
            pool: Pool::new(
                card,
                start,
                size,
                Stream {
                    context,
                    handle: None,
                },
            ),
            watched: FxHashMap::default(),
            others: FxHashMap::default(),
            crowded: UNWATCHED,
        })
    }

    pub fn shortcut(&self) -> FastPath {
        FastPath {
            shelves: self.pool.shelves.clone(),
            primary: self.pool.upstream.context,
        }
    }

    pub fn addresses(&self) -> Range<u64> {
        let Pages { start, size, .. } = self.pool.upstream.pages;
        start..start + size
    }

    #[inline]
    pub fn alloc(&mut self, want: AllocRequest) -> Result<u64> {
        let lane = self.lane(want.stream)?;
        let address = self
            .pool
            .alloc(lane, want.size, want.alignment, want.insist)?;
        if want.shelved
            && let Some(key) = self.shelf_key(want.stream, lane)
        {
            self.pool.shelve(address, key);
        }
        Ok(address)
    }

    #[inline]
    pub fn free(&mut self, address: u64, stream: Option<usize>) -> Result<u64> {
        let stream = match stream {
            None if streams::is_any_capturing() => self.home_handle(address),
            given => given,
        };
        let lane = stream.map(|stream| self.lane(stream)).transpose()?;
        self.pool.free(address, lane)
    }

    /// The size of a live block, and of its pages.
    pub fn describe(&self, address: u64) -> Result<(u64, u64)> {
        self.pool
            .describe(address)
            .map(|(size, page, _)| (size, page))
            .ok_or(Error::NotABlock(address))
    }

    pub fn export(&self, page: u64) -> Result<OwnedFd> {
        self.pool.upstream.pages.export(page)
    }

    /// The key by which [`FastPath`] will look for the shelf of a stream's lane, if it will.
    fn shelf_key(&self, stream: usize, lane: Lane) -> Option<u64> {
        let Stream { context, handle } = *self.pool.stream(lane).filter(|_| stream != ANY)?;
        match handle {
            Some(LEGACY) if context != self.pool.upstream.context => None,
            Some(handle) => Some(handle as u64),
            None => streams::id_of(stream).ok().map(key_of_id),
        }
    }

    /// The stream that took a block, if that could have started capturing since.
    #[cold]
    fn home_handle(&self, address: u64) -> Option<usize> {
        let (_, _, home) = self.pool.describe(address)?;
        self.pool
            .stream(home)?
            .handle
            .filter(|handle| *handle > LEGACY)
    }

    #[inline]
    fn lane(&mut self, stream: usize) -> Result<Lane> {
        let key = if let Some(capture) = streams::capture_of(stream)? {
            return self.capture_lane(capture, stream);
        } else if stream <= LEGACY {
            Key::Legacy(Context::current())
        } else if let Some(lane) = self.watched.get(&stream) {
            return Ok(*lane);
        } else if stream == ANY {
            return Ok(Lane::ANYWHERE);
        } else {
            Key::Id(streams::id_of(stream)?)
        };
        match self.others.get(&key) {
            Some(lane) => Ok(*lane),
            None => self.new_lane(key, stream),
        }
    }

    #[cold]
    fn new_lane(&mut self, key: Key, stream: usize) -> Result<Lane> {
        if let Some(&context) = WATCHED.lock().get(&stream) {
            let lane = self.pool.open(Stream {
                context,
                handle: Some(stream),
            });
            self.watched.insert(stream, lane);
            return Ok(lane);
        }
        self.weed();
        let VmmUpstream {
            device,
            context: primary,
            ..
        } = self.pool.upstream;
        let lane = match key {
            Key::Legacy(Some(context)) if context == primary || context.device()? == device => {
                self.pool.open(Stream {
                    context,
                    handle: Some(LEGACY),
                })
            }
            Key::Legacy(_) => match self.others.get(&Key::Legacy(Some(primary))) {
                Some(lane) => *lane,
                None => self.new_lane(Key::Legacy(Some(primary)), stream)?,
            },
            _ => self.pool.open(Stream {
                context: streams::context_of(stream)?,
                handle: None,
            }),
        };
        self.others.insert(key, lane);
        Ok(lane)
    }

    #[cold]
    fn capture_lane(&mut self, capture: streams::Capture, stream: usize) -> Result<Lane> {
        let key = Key::Captured {
            capture: capture.id,
            stream: streams::name_of(stream),
        };
        if let Some(lane) = self.others.get(&key) {
            return Ok(*lane);
        }
        self.weed();
        let lane = self.pool.open_until(Fence::behind_graph(capture.graph)?);
        self.others.insert(key, lane);
        Ok(lane)
    }

    /// Nothing says when an unwatched stream is gone, so from time to time all are taken to be.
    fn weed(&mut self) {
        if self.others.len() >= self.crowded {
            self.others.retain(|key, lane| {
                if let Key::Id(_) = key {
                    self.pool.close(*lane, None);
                }
                self.pool.is_open(*lane)
            });
            self.crowded = 2 * self.others.len() + UNWATCHED;
        }
    }
}

impl BackendControl for VmmBackend {
    fn usage(&mut self) -> &mut Usage {
        &mut self.pool.usage
    }

    fn record_use(&mut self, address: u64, stream: usize) -> Result<()> {
        let lane = self.lane(stream)?;
        self.pool.record_use(address, lane)
    }

    fn is_for_one_stream(&self, address: u64) -> Result<bool> {
        let (_, _, home) = self
            .pool
            .describe(address)
            .ok_or(Error::NotABlock(address))?;
        Ok(home != Lane::ANYWHERE)
    }

    fn shrink(&mut self, patience: Patience) -> Result<bool> {
        self.pool.shrink(patience)
    }

    fn defragment(&mut self) -> Result<()> {
        self.pool.defragment()
    }

    fn admit_peer(&mut self, peer: c_int) -> Result<()> {
        self.pool.upstream.pages.admit(peer)
    }

    fn before_capture(&mut self) {
        self.pool.fence_all();
    }

    fn forget_stream(&mut self, stream: usize, usable: bool) {
        if let Some(lane) = self.watched.remove(&stream) {
            let context = self
                .pool
                .stream(lane)
                .map(|stream| stream.context)
                .filter(|_| usable);
            let last = context.and_then(|context| Fence::behind_stream(context, stream).ok());
            let _entered = self.pool.upstream.enter();
            self.pool.close(lane, last);
        }
    }

    fn forget_context(&mut self, context: Context) {
        let _entered = context.enter();
        let pool = &mut self.pool;
        let mut keep = |lane: &mut Lane| {
            if pool
                .stream(*lane)
                .is_some_and(|stream| stream.context == context)
            {
                pool.close(*lane, Some(Fence::Passed));
            }
            pool.is_open(*lane)
        };
        self.watched.retain(|_, lane| keep(lane));
        self.others
            .retain(|key, lane| keep(lane) && *key != Key::Legacy(Some(context)));
        // The fences that are left in that context have passed, and must go before it does.
        self.pool.look_at_all();
    }
}
