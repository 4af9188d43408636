//! The parts of the released API that `scripts/check-api` cannot see in a list of items. If this
//! stops compiling, so do users' programs.

use std::io;
use std::marker::PhantomData;

use petasos::{
    Addr, CallError, Device, DeviceMemory, Error, FileRange, Operation, Pending, Readable,
    Responder, Result, Rpc, Segments, ToAddr, Writable,
};

/// Implements only the methods that the release requires.
struct Foreign;

impl DeviceMemory for Foreign {
    fn size(&self) -> u64 {
        0
    }

    fn copy_to_host(&self, _: u64, _: &mut [u8]) -> io::Result<()> {
        Ok(())
    }

    fn copy_from_host(&self, _: u64, _: &[u8]) -> io::Result<()> {
        Ok(())
    }
}

impl ToAddr for Foreign {
    fn to_addr(&self) -> Result<Addr> {
        Ok(Addr::default())
    }
}

/// Both traits that programs implement can be used as objects.
const _: (&dyn DeviceMemory, &dyn ToAddr) = (&Foreign, &Foreign);

/// The sealed traits hold for these types.
const _: () = {
    const fn readable<B: Readable>() {}
    const fn writable<B: Writable>() {}
    const fn any_readable<B: AsRef<[u8]> + Send + Sync + 'static, D: DeviceMemory>() {
        readable::<B>();
        readable::<Segments<B>>();
        readable::<Device<D>>();
        readable::<FileRange>();
    }
    const fn any_writable<B: AsMut<[u8]> + Send + 'static, D: DeviceMemory>() {
        writable::<B>();
        writable::<Segments<B>>();
        writable::<Device<D>>();
        writable::<FileRange>();
    }
    any_readable::<Vec<u8>, Foreign>();
    any_writable::<Vec<u8>, Foreign>();
};

/// `CallError` can be matched without a wildcard.
const _: fn(CallError) -> Error = |(CallError::App(error) | CallError::Failed(error))| error;

/// An error type that is left out is `Error`.
const _: () = {
    const fn same<T>(_: PhantomData<T>, _: PhantomData<T>) {}
    same(PhantomData::<CallError>, PhantomData::<CallError<Error>>);
    same(PhantomData::<Operation<u8>>, PhantomData::<Operation<u8, Error>>);
    same(PhantomData::<Pending<u8>>, PhantomData::<Pending<u8, Error>>);
    same(PhantomData::<Responder<u8>>, PhantomData::<Responder<u8, Error>>);
    same(PhantomData::<Result<u8>>, PhantomData::<Result<u8, Error>>);
    same(PhantomData::<Rpc<u8, u8>>, PhantomData::<Rpc<u8, u8, Error>>);
};
