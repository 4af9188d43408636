//! Pools of buffers.

use std::mem::MaybeUninit;

use petasos::{Error, ErrorKind};

use crate::boundary::{free, limited, make, need};
use crate::engine::Engine;
use crate::memory::Memory;
use crate::status::Status;

/// A fixed number of equal buffers, which are the fastest memory for transfers. Over shm://, a peer that
/// is lent one of them can read them all.
pub struct Pool(petasos::Pool);

/// Makes a pool of `count` buffers of `size` bytes.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_engine_pool(
    engine: Option<&Engine>,
    count: usize,
    size: usize,
    pool: Option<&mut MaybeUninit<*mut Pool>>,
) -> Status {
    make(pool, || need(engine, "engine")?.handle.pool(count, size).map(Pool))
}

/// Takes a buffer, and blocks for its turn if there is none. It holds what its last user left.
/// petasos_memory_data says where it is, and petasos_memory_free gives it back.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_pool_get(
    pool: Option<&Pool>,
    timeout_ms: i64,
    buffer: Option<&mut MaybeUninit<*mut Memory>>,
) -> Status {
    make(buffer, || limited(need(pool, "pool")?.0.get(), timeout_ms).wait().map(Memory::pooled))
}

/// Takes a buffer if there is one, and otherwise fails with PETASOS_EXHAUSTED.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_pool_try_get(
    pool: Option<&Pool>,
    buffer: Option<&mut MaybeUninit<*mut Memory>>,
) -> Status {
    let empty = || Error::new(ErrorKind::Exhausted, "no buffer of the pool is free");
    make(buffer, || need(pool, "pool")?.0.try_get().map(Memory::pooled).ok_or_else(empty))
}

/// Frees a pool. Buffers that were taken stay valid.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_pool_free(pool: Option<Box<Pool>>) -> Status {
    free(pool)
}
