//! Registering the program's handlers, and running them.

use std::ffi::c_void;
use std::future::ready;

use petasos::{Error, ErrorKind, Result, Undecoded};

use crate::boundary::{enter, need};
use crate::call::Call;
use crate::engine::Engine;
use crate::reader::Reader;
use crate::reply::{Refusal, Reply};
use crate::responder::Responder;
use crate::rpc::Rpc;
use crate::status::{Moment, PETASOS_APP_ERROR, PETASOS_OK, Status};
use crate::writer::Writer;

/// Reads `args`, writes `reply`, and returns PETASOS_OK. Those two and `call` are lent until it returns.
///
/// Any other status fails the call, with the text of this thread's last error if the handler has had
/// one with that status: see petasos_fail. A failed read or write fails the call too. A handler must
/// return: no C++ exception, longjmp or pthread_exit may leave it.
pub type Handler = Option<
    unsafe extern "C" fn(
        call: *const Call,
        args: *mut Reader,
        reply: *mut Writer,
        data: *mut c_void,
    ) -> Status,
>;

/// Gives `responder` to petasos_responder_send, now or later and on any thread. `call` and `args` are
/// lent until then.
pub type DeferredHandler = Option<
    unsafe extern "C" fn(
        call: *const Call,
        args: *mut Reader,
        responder: *mut Responder,
        data: *mut c_void,
    ),
>;

/// One call, from its arguments to its answer.
pub(crate) struct Serving {
    pub call: Call,
    pub args: Reader,
    began: Moment,
    app_errors: bool,
}

impl Serving {
    #[inline(always)]
    fn new(call: petasos::Call, args: Undecoded, app_errors: bool) -> Self {
        Self { call: Call::new(call), args: Reader::lent(args), began: Moment::now(), app_errors }
    }

    /// The answer of a handler that ended with `status`.
    #[inline(always)]
    pub fn answer(&self, status: Status, reply: Reply) -> Result<Reply, Refusal> {
        if status == PETASOS_OK && self.args.check().is_ok() && reply.check().is_ok() {
            return Ok(reply);
        }
        Err(self.refusal(status, reply))
    }

    #[cold]
    fn refusal(&self, status: Status, reply: Reply) -> Refusal {
        let error = match (status, self.args.check(), reply.check()) {
            (PETASOS_APP_ERROR, _, Ok(())) if self.app_errors => return Refusal::Own(reply),
            (PETASOS_OK, Err(flaw), _) => flaw.context("the handler cannot read its arguments"),
            (PETASOS_OK | PETASOS_APP_ERROR, _, Err(flaw)) => {
                flaw.context("the handler cannot write its reply")
            }
            _ => self.began.error_for(status),
        };
        Refusal::new(error, self.app_errors)
    }
}

/// A function of the program's, with what it is called with.
#[derive(Clone, Copy)]
struct Registered<F> {
    function: F,
    data: *mut c_void,
    app_errors: bool,
}

// SAFETY: the header says on which threads a handler runs, and only the handler looks at `data`.
unsafe impl<F: Send> Send for Registered<F> {}
// SAFETY: as above.
unsafe impl<F: Sync> Sync for Registered<F> {}

impl<F> Registered<F> {
    fn new(rpc: &Rpc, function: Option<F>, data: *mut c_void) -> Result<Self> {
        Ok(Self { function: need(function, "handler")?, data, app_errors: rpc.app_errors })
    }

    #[cold]
    fn refuse_names(&self) -> Refusal {
        let text = "the handler is written in C, which reads no named fields; call it with \
                    positional arguments";
        Refusal::new(Error::new(ErrorKind::Unsupported, text), self.app_errors)
    }
}

impl
    Registered<unsafe extern "C" fn(*const Call, *mut Reader, *mut Writer, *mut c_void) -> Status>
{
    #[inline(always)]
    fn run(&self, call: petasos::Call, args: Undecoded) -> Result<Reply, Refusal> {
        if args.is_named() {
            return Err(self.refuse_names());
        }
        let mut reply = Reply::new();
        let mut serving = Serving::new(call, args, self.app_errors);
        // SAFETY: the program registered this function to be called so.
        let status =
            unsafe { (self.function)(&serving.call, &mut serving.args, &mut *reply, self.data) };
        serving.answer(status, reply)
    }
}

impl Registered<unsafe extern "C" fn(*const Call, *mut Reader, *mut Responder, *mut c_void)> {
    fn defer(&self, call: petasos::Call, args: Undecoded, to: petasos::Responder<Reply, Refusal>) {
        if args.is_named() {
            return to.send(Err(self.refuse_names()));
        }
        let serving = Serving::new(call, args, self.app_errors);
        let it = Box::into_raw(Box::new(Responder { serving, to }));
        // SAFETY: the program registered this function to be called so. It owns the responder from here.
        unsafe {
            let (call, args) = (&raw const (*it).serving.call, &raw mut (*it).serving.args);
            (self.function)(call, args, it, self.data);
        }
    }
}

/// Serves `rpc` with a handler that runs in the progress loop, and so must not block or compute for
/// long. That is on whichever thread drives the engine: one at a time for each of its cores.
///
/// `data` is passed to the handler, and is in use until the engine has been freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn petasos_engine_register(
    engine: Option<&Engine>,
    rpc: Option<&Rpc>,
    handler: Handler,
    data: *mut c_void,
) -> Status {
    enter(|| {
        let (engine, rpc) = (need(engine, "engine")?, need(rpc, "rpc")?);
        let handler = Registered::new(rpc, handler, data)?;
        Ok(engine.handle.register(rpc.served, move |call, args| ready(handler.run(call, args)))?)
    })
}

/// The same with a handler that may block, as for a pull. It runs on the engine's worker threads,
/// several calls at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn petasos_engine_register_blocking(
    engine: Option<&Engine>,
    rpc: Option<&Rpc>,
    handler: Handler,
    data: *mut c_void,
) -> Status {
    enter(|| {
        let (engine, rpc) = (need(engine, "engine")?, need(rpc, "rpc")?);
        let (handler, gate) = (Registered::new(rpc, handler, data)?, engine.gate.clone());
        Ok(engine.handle.register_blocking(rpc.served, move |call, args| {
            let answer = gate.pass(|| handler.run(call, args));
            answer.unwrap_or_else(|error| Err(Refusal::new(error, handler.app_errors)))
        })?)
    })
}

/// The same with a handler that replies later. It runs in the progress loop, and must not block.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn petasos_engine_register_deferred(
    engine: Option<&Engine>,
    rpc: Option<&Rpc>,
    handler: DeferredHandler,
    data: *mut c_void,
) -> Status {
    enter(|| {
        let (engine, rpc) = (need(engine, "engine")?, need(rpc, "rpc")?);
        let handler = Registered::new(rpc, handler, data)?;
        let defer = move |call, args, responder| handler.defer(call, args, responder);
        Ok(engine.handle.register_deferred(rpc.served, defer)?)
    })
}

/// Stops serving `rpc`. Calls that the engine has already taken up still run.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_engine_unregister(engine: Option<&Engine>, rpc: Option<&Rpc>) -> Status {
    enter(|| Ok(need(engine, "engine")?.handle.unregister(need(rpc, "rpc")?.served)?))
}
