//! The pool, over CUDA's virtual memory and streams.

use std::{
    ffi::c_int,
    ops::Range,
    os::fd::OwnedFd,
    sync::Arc,
    time::{Duration, Instant},
};

use rustc_hash::FxHashMap;

use super::{Upkeep, Want};
use crate::{
    cuda::{
        self, Context,
        fence::Fence,
        get,
        pages::{Kind, Pages},
    },
    error::{Error, Result, Status},
    pool::{COARSE_PAGE, Lane, Locked, Patience, Pool, Shelves, Supplier},
    streams::{self, ANY, LEGACY, WATCHED},
    usage::Usage,
};

/// Addresses cost nothing, and holes between live blocks use them up.
const ADDRESSES: u64 = 1 << 40;
/// How many lanes of streams that may be gone are kept, at least.
const UNWATCHED: usize = 128;

/// How to place a fence behind a lane's work.
#[derive(Clone, Copy)]
pub struct Stream {
    context: Context,
    /// None if the handle cannot be trusted to last, so that the whole context must be fenced.
    handle: Option<usize>,
}

/// What tells apart the streams whose handles do not.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Key {
    Legacy(Option<Context>),
    Id(u64),
    Captured { capture: u64, stream: usize },
}

struct Card {
    device: c_int,
    context: Context,
    kind: Kind,
    pages: Pages,
    born: Instant,
}

pub struct Paged {
    pool: Pool<Card>,
    /// By handle.
    watched: FxHashMap<usize, Lane>,
    others: FxHashMap<Key, Lane>,
    /// The length at which `others` is next weeded.
    crowded: usize,
}

/// The way to a stream's shelf, which needs no lock on the pool.
pub struct Shortcut {
    shelves: Arc<Shelves>,
    primary: Context,
}

/// No handle has its top bit set.
fn key_of_id(id: u64) -> u64 {
    id | 1 << 63
}

impl Shortcut {
    #[inline]
    pub fn take(&self, size: u64, stream: usize) -> Option<u64> {
        self.shelf(stream)?.take(size)
    }

    #[inline]
    pub fn put(&self, address: u64, stream: usize) -> Option<()> {
        self.shelf(stream)?.put(address)
    }

    pub fn idle_bytes(&self) -> u64 {
        self.shelves.idle_bytes()
    }

    #[inline]
    fn shelf(&self, stream: usize) -> Option<Locked<'_>> {
        if stream <= LEGACY {
            let in_primary = Context::current().is_none_or(|context| context == self.primary);
            return in_primary.then(|| self.shelves.of(LEGACY as u64))?;
        }
        if stream == ANY || streams::may_be_capturing(stream) {
            return None;
        }
        self.shelves
            .of(stream as u64)
            .or_else(|| self.shelves.of(key_of_id(streams::id_of(stream).ok()?)))
    }
}

impl Paged {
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
        let card = Card { device, context, kind, pages, born: Instant::now() };
        Ok(Self {
            pool: Pool::new(card, start, size, Stream { context, handle: None }),
            watched: FxHashMap::default(),
            others: FxHashMap::default(),
            crowded: UNWATCHED,
        })
    }

    pub fn shortcut(&self) -> Shortcut {
        Shortcut { shelves: self.pool.shelves.clone(), primary: self.pool.supplier.context }
    }

    pub fn addresses(&self) -> Range<u64> {
        let Pages { start, size, .. } = self.pool.supplier.pages;
        start..start + size
    }

    #[inline]
    pub fn alloc(&mut self, want: Want) -> Result<u64> {
        let lane = self.lane(want.stream)?;
        let address = self.pool.alloc(lane, want.size, want.alignment, want.insist)?;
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
        self.pool.supplier.pages.export(page)
    }

    /// The key by which [`Shortcut`] will look for the shelf of a stream's lane, if it will.
    fn shelf_key(&self, stream: usize, lane: Lane) -> Option<u64> {
        let Stream { context, handle } = *self.pool.stream(lane).filter(|_| stream != ANY)?;
        match handle {
            Some(LEGACY) if context != self.pool.supplier.context => None,
            Some(handle) => Some(handle as u64),
            None => streams::id_of(stream).ok().map(key_of_id),
        }
    }

    /// The stream that took a block, if that could have started capturing since.
    #[cold]
    fn home_handle(&self, address: u64) -> Option<usize> {
        let (_, _, home) = self.pool.describe(address)?;
        self.pool.stream(home)?.handle.filter(|handle| *handle > LEGACY)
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
            let lane = self.pool.open(Stream { context, handle: Some(stream) });
            self.watched.insert(stream, lane);
            return Ok(lane);
        }
        self.weed();
        let Card { device, context: primary, .. } = self.pool.supplier;
        let lane = match key {
            Key::Legacy(Some(context)) if context == primary || context.device()? == device => {
                self.pool.open(Stream { context, handle: Some(LEGACY) })
            }
            Key::Legacy(_) => match self.others.get(&Key::Legacy(Some(primary))) {
                Some(lane) => *lane,
                None => self.new_lane(Key::Legacy(Some(primary)), stream)?,
            },
            _ => self.pool.open(Stream { context: streams::context_of(stream)?, handle: None }),
        };
        self.others.insert(key, lane);
        Ok(lane)
    }

    #[cold]
    fn capture_lane(&mut self, capture: streams::Capture, stream: usize) -> Result<Lane> {
        let key = Key::Captured { capture: capture.id, stream: streams::name_of(stream) };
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

impl Upkeep for Paged {
    fn usage(&mut self) -> &mut Usage {
        &mut self.pool.usage
    }

    fn record_use(&mut self, address: u64, stream: usize) -> Result<()> {
        let lane = self.lane(stream)?;
        self.pool.record_use(address, lane)
    }

    fn is_for_one_stream(&self, address: u64) -> Result<bool> {
        let (_, _, home) = self.pool.describe(address).ok_or(Error::NotABlock(address))?;
        Ok(home != Lane::ANYWHERE)
    }

    fn shrink(&mut self, patience: Patience) -> Result<bool> {
        self.pool.shrink(patience)
    }

    fn defragment(&mut self) -> Result<()> {
        self.pool.defragment()
    }

    fn admit_peer(&mut self, peer: c_int) -> Result<()> {
        self.pool.supplier.pages.admit(peer)
    }

    fn before_capture(&mut self) {
        self.pool.fence_all();
    }

    fn forget_stream(&mut self, stream: usize, usable: bool) {
        if let Some(lane) = self.watched.remove(&stream) {
            let context = self.pool.stream(lane).map(|stream| stream.context).filter(|_| usable);
            let last = context.and_then(|context| Fence::behind_stream(context, stream).ok());
            let _entered = self.pool.supplier.enter();
            self.pool.close(lane, last);
        }
    }

    fn forget_context(&mut self, context: Context) {
        let _entered = context.enter();
        let pool = &mut self.pool;
        let mut keep = |lane: &mut Lane| {
            if pool.stream(*lane).is_some_and(|stream| stream.context == context) {
                pool.close(*lane, Some(Fence::Passed));
            }
            pool.is_open(*lane)
        };
        self.watched.retain(|_, lane| keep(lane));
        self.others.retain(|key, lane| keep(lane) && *key != Key::Legacy(Some(context)));
        // The fences that are left in that context have passed, and must go before it does.
        self.pool.look_at_all();
    }
}

impl Supplier for Card {
    type Stream = Stream;
    type Fence = Fence;
    type Entered = cuda::Entered;

    fn enter(&mut self) -> Result<cuda::Entered> {
        self.context.enter_primary(self.device)
    }

    fn map(&mut self, start: u64, size: u64, page: u64) -> Result<()> {
        self.pages.map(start, size, page, || self.kind.create(page))
    }

    fn unmap(&mut self, start: u64, size: u64, page: u64) -> Result<()> {
        self.pages.unmap(start, size, page)
    }

    fn available(&mut self) -> Result<u64> {
        cuda::available()
    }

    /// The guard asks the other processes before it refuses.
    fn demand(&mut self, bytes: u64) -> Result<()> {
        self.kind.try_out(bytes)
    }

    fn fence(&mut self, stream: &Stream, may_block: bool) -> Option<Fence> {
        match stream.handle {
            _ if streams::is_any_capturing() => None,
            Some(handle) => Fence::behind_stream(stream.context, handle).ok(),
            None => Fence::behind_context(stream.context, may_block).ok()?,
        }
    }

    fn has_passed(&mut self, fence: &Fence, wait: bool) -> bool {
        fence.has_passed(wait)
    }

    fn now(&mut self) -> Duration {
        self.born.elapsed()
    }
}
