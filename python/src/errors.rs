//! Our errors as the exceptions of `popdist._errors`.

use popdist::Error;
use pyo3::{PyErr, exceptions::PySystemExit, import_exception};

import_exception!(popdist._errors, ConfigError);
import_exception!(popdist._errors, JobFailed);
import_exception!(popdist._errors, Regrouping);
import_exception!(popdist._errors, UsageError);

mod base {
    pyo3::import_exception!(popdist._errors, Error);
}

pub fn exception(error: Error) -> PyErr {
    match error {
        Error::Config(message) => ConfigError::new_err(message),
        Error::Usage(message) => UsageError::new_err(message),
        Error::Failed(failure) => JobFailed::new_err((failure.message, failure.instance)),
        Error::Regrouping(reason) => Regrouping::new_err(reason),
        // The status of any process that obeys SIGTERM.
        Error::Left => PySystemExit::new_err(143),
        other => general(other.to_string()),
    }
}

pub fn general(message: String) -> PyErr {
    base::Error::new_err(message)
}
