//! The single-threaded runtime on which a launcher or an agent does its work.

use std::io;

pub(crate) fn block_on<T>(work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let result = tokio::task::LocalSet::new().block_on(&runtime, work);
    // A name lookup that is still running must not hold up the exit.
    runtime.shutdown_background();
    result
}
