//! Blocking without the GIL, while Ctrl-C and a caller's timeout still work.

use std::cell::{Cell, RefCell};

use popdist::Error;
use pyo3::{PyErr, PyResult, Python};

use crate::errors::exception;

/// How often popdist calls [`is_interrupted`].
const POLLS_PER_SECOND: f64 = 10.0;

pyo3::import_exception!(popdist._errors, Timeout);

thread_local! {
    /// What a signal handler raised during this thread's call.
    static RAISED: RefCell<Option<PyErr>> = const { RefCell::new(None) };
    /// Polls are counted rather than seconds, so that a stopped job does not time out.
    static POLLS_LEFT: Cell<f64> = const { Cell::new(f64::INFINITY) };
}

pub fn is_interrupted() -> bool {
    if let Some(Err(raised)) = Python::try_attach(|py| py.check_signals()) {
        RAISED.set(Some(raised));
        return true;
    }
    POLLS_LEFT.replace(POLLS_LEFT.get() - 1.0) < 0.0
}

/// Runs `call` without the GIL. It ends with `Timeout` once it has waited for other instances for
/// `timeout` seconds.
pub fn block_on<T: Send>(
    py: Python,
    timeout: f64,
    call: impl FnOnce() -> popdist::Result<T> + Send,
) -> PyResult<T> {
    POLLS_LEFT.set(timeout * POLLS_PER_SECOND);
    py.detach(call)
        .map_err(|error| match (RAISED.take(), error) {
            (Some(raised), _) => raised,
            (None, Error::Interrupted) => Timeout::new_err(format!(
                "timed out after {timeout} s of waiting for other instances: the timeout of the group has passed"
            )),
            (None, error) => exception(error),
        })
}
