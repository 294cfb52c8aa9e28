//! The runtime's models and sessions, for the package `popart`.

mod arrays;
mod model;
mod optimizer;
mod session;

pub use model::Model;
pub use session::Session;

use pyo3::PyErr;

pyo3::import_exception!(popart._errors, popart_exception);

fn exception(error: impl ToString) -> PyErr {
    popart_exception::new_err(error.to_string())
}
